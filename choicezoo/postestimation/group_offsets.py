"""The part of each fitted person's coefficients that comes from group effects.

A term's offset is the mean of its effects over the person's rows. So a person who shops in one
store has that store's slope, and a population summary weights each store by its persons.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import coo_array, csr_array

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.design.group_effects import INTERCEPT_TERM
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.postestimation.price_derivatives import get_row_weights
from choicezoo.problem.problem import Problem
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import IntArray


@dataclass(frozen=True, eq=False)
class GroupOffsets:
    """Linear maps from the group effects to the fitted persons' coefficients.

    Attributes
    ----------
    term_indices
        The term to which each map adds. An index beyond the model's terms appends a coefficient.
    matrices
        The maps, each with shape (person, effect).
    """

    term_indices: tuple[int, ...] = ()
    matrices: tuple[csr_array, ...] = ()

    @classmethod
    def from_problem(cls, problem: Problem, excluded_terms: Container[int] = ()) -> Self:
        """Map each block to the term of the same name, unless that is in `excluded_terms`.

        The intercepts of alternatives, as in (1 | item), belong to no person and are omitted.
        """
        design = problem.design
        index = design.group_effects
        offsets = cls()
        if index is None:
            return offsets

        row_persons = design.person[offsets_to_group_indices(design.task_offsets)]
        row_weights = get_row_weights(design)
        for block_index, block in enumerate(index.blocks):
            is_intercept = block.term == INTERCEPT_TERM
            term = INTERCEPT if is_intercept else block.term
            if term not in design.terms or (is_intercept and block.is_by_alternative):
                continue
            term_index = design.terms.index(term)
            if term_index in excluded_terms:
                continue

            start, end = index.block_offsets[block_index : block_index + 2]
            entries = coo_array(index.matrix[:, start:end][design.unique_row_index])
            persons = row_persons[entries.row]
            weights = row_weights[entries.row]
            weights = weights / np.bincount(persons, weights)[persons]
            shape = (len(design.persons), index.effect_count)
            matrix = csr_array((weights, (persons, start + entries.col)), shape)
            offsets = offsets.append_maps([term_index], [matrix])
        return offsets

    def append_maps(self, term_indices: Sequence[int], matrices: Sequence[csr_array]) -> Self:
        """Return these offsets with further maps."""
        return replace(
            self,
            term_indices=(*self.term_indices, *term_indices),
            matrices=(*self.matrices, *matrices),
        )

    def add_to(
        self, parameters: LikelihoodParameters, persons: slice | IntArray = slice(None)
    ) -> LikelihoodParameters:
        """Add the offsets to `parameters.coef`, whose rows are the fitted `persons`."""
        if not self.matrices:
            return parameters

        person_count, effect_count = self.matrices[0].shape
        term_count = parameters.coef.shape[-1]
        effects = parameters.structural_parameters[-effect_count:]
        offsets = np.zeros((person_count, max(term_count, max(self.term_indices) + 1)))
        for term_index, matrix in zip(self.term_indices, self.matrices, strict=True):
            offsets[:, term_index] += matrix @ effects

        coef = np.pad(parameters.coef, [(0, 0), (0, 0), (0, offsets.shape[1] - term_count)])
        return parameters._replace(coef=coef + offsets[persons, None])
