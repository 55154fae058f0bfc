"""The likelihood of a design on NumPy arrays: the interface to the compiled kernels.

Sampling, point estimation and prediction all evaluate the likelihood through this module.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.group_noise import NEW_LEVEL_DRAW_COUNT
from choicezoo.likelihood.nesting import Nesting
from choicezoo.likelihood.numba import entry_points, parallel
from choicezoo.likelihood.numba.packing import FIRST_CELL, PackedDesign, PackedIndex, pack_design
from choicezoo.likelihood.numba.simd import SIMD_WIDTH
from choicezoo.likelihood.numba.smooth_maximum import build_subset_membership, build_subset_pairs
from choicezoo.utils.numerics import TINY
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

_CELLS_PER_CHUNK = 1024  # bounds the temporary arrays of `Likelihood.term_scale`


class LikelihoodParameters(NamedTuple):
    """One value of all the parameters of the likelihood, as arrays or PyTensor variables.

    A group axis of length 1 is shared by all groups.

    Attributes
    ----------
    coef
        Shape (group, k, term). Each coefficient vector k belongs to a mixture component, or to a
        taste from which the components (subsets of tastes) are built.
    log_weight
        Shape (group, component): the log prior probabilities of the components.
    structural_parameters
        With nests, the dissimilarities and then any log allocations. With tastes, the temperature.
        With lookups, the item effects and table entries. The parameters of any group terms
        follow, in the layout that `GroupEffectIndex` describes.
    """

    coef: Any
    log_weight: Any = np.zeros((1, 1))
    structural_parameters: Any = np.zeros(0)

    def select_persons(self, persons: slice | IntArray) -> LikelihoodParameters:
        """Index the group axis of `coef` and `log_weight`, unless all groups share it."""
        coef = self.coef if len(self.coef) == 1 else self.coef[persons]
        log_weight = self.log_weight if len(self.log_weight) == 1 else self.log_weight[persons]
        return LikelihoodParameters(coef, log_weight, self.structural_parameters)


class LikelihoodGradient(NamedTuple):
    """The log-likelihood of each group, and the gradient of their sum.

    Attributes
    ----------
    loglik
        Shape (group,).
    coef
        The gradient with respect to `coef`, with its shape.
    posterior
        Shape (group, component): the posterior probabilities of the components. They are also the
        gradient with respect to each group's `log_weight`.
    structural_parameters
        The gradient with respect to `structural_parameters`, with its shape.
    """

    loglik: FloatArray
    coef: FloatArray
    posterior: FloatArray
    structural_parameters: FloatArray


def _broadcast_coef(parameters: LikelihoodParameters, group_count: int) -> LikelihoodParameters:
    """Give each group its own row of `coef`, so that the kernels return results by group."""
    coef = np.broadcast_to(parameters.coef, (group_count, *parameters.coef.shape[1:]))
    return parameters._replace(coef=coef)


def _weight_groups(values: FloatArray, weight: FloatArray, coef_count: int) -> FloatArray:
    """Weight the first axis, and sum over it if the groups share their coefficients."""
    values = (values.T * weight).T
    return np.asarray(values.sum(axis=0, keepdims=True) if coef_count == 1 else values)


def _get_task_frequency(design: DesignMatrix, is_panel: bool) -> FloatArray:
    """Return how many times each task counts within its group.

    In a panel, a survey weight applies to the person, so each task with a positive weight counts
    once.
    """
    return (
        (design.weight > 0).astype(float)
        if is_panel and design.has_survey_weights
        else design.weight
    )


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The likelihood of the responses in one design. Create it with `from_design`.

    Attributes
    ----------
    design
        The tasks and responses.
    packed
        `design` in the layout of the kernels.
    packed_index
        The position in `packed` of each task and row of `design`.
    is_panel
        Whether each group is a person. Otherwise the groups are arbitrary chunks of tasks.
    nesting
        The nests, or None.
    taste_count
        The number of tastes in a multi-taste model, and otherwise 1.
    keeps_utility_levels
        Whether the packed utilities are guaranteed not to be differenced within tasks.
    """

    design: DesignMatrix
    packed: PackedDesign
    packed_index: PackedIndex
    is_panel: bool
    nesting: Nesting | None
    taste_count: int
    keeps_utility_levels: bool

    @classmethod
    def from_design(
        cls,
        design: DesignMatrix,
        *,
        is_panel: bool,
        nesting: Nesting | None = None,
        taste_count: int = 1,
        keeps_utility_levels: bool = False,
    ) -> Self:
        """Pack `design`, and return its likelihood.

        Without `is_panel`, persons are homogeneous, so every person has all the tastes.
        `compute_log_sums` requires `keeps_utility_levels`.
        """
        if design.offset is not None and (is_panel or nesting or taste_count > 1):
            raise ValueError(
                "These tasks list a sample of their alternatives, and the sampling correction is "
                "valid only in a plain logit. Fit MNL, or list all alternatives with "
                "data.unsampled()."
            )
        pairs = build_subset_pairs(taste_count, not is_panel)
        frequency_design = replace(design, weight=_get_task_frequency(design, is_panel))
        packed, packed_index = pack_design(
            frequency_design,
            is_panel=is_panel,
            nesting=nesting,
            subset_pairs=pairs,
            keeps_utility_levels=keeps_utility_levels,
        )
        return cls(
            design, packed, packed_index, is_panel, nesting, taste_count, keeps_utility_levels
        )

    def with_design(self, design: DesignMatrix) -> Self:
        """Return a likelihood with the same options for another design."""
        return self.from_design(
            design,
            is_panel=self.is_panel,
            nesting=self.nesting,
            taste_count=self.taste_count,
            keeps_utility_levels=self.keeps_utility_levels,
        )

    def with_responses(self, responses: IntArray) -> Self:
        """Return the likelihood of other `responses` (task, stage) to the same tasks."""
        if self.design.chosen is not None and np.array_equal(responses, self.design.responses):
            return self
        return self.with_design(self.design.with_responses(responses))

    def with_fixed_group_parameters(self, values: FloatArray | None) -> Self:
        """Return the likelihood with the group parameters fixed at `values`, or free if None."""
        return replace(self, design=self.design.with_fixed_group_parameters(values))

    def with_new_level_noise(self, noise: FloatArray) -> Self:
        """Return the likelihood with the new levels' effects at `noise` standard deviations."""
        assert self.design.group_effects is not None
        group_effects = replace(self.design.group_effects, new_level_noise=noise)
        return replace(self, design=self.design.with_group_effects(group_effects))

    def with_new_level_draw(self, draw_index: int) -> Self:
        """Return the likelihood with any new levels' effects at one point of a Latin hypercube."""
        if not (self.design.group_effects and self.new_level_count):
            return self
        group_effects = self.design.group_effects.with_new_level_draw(draw_index)
        return replace(self, design=self.design.with_group_effects(group_effects))

    def resample_person_effects(
        self, parameters: LikelihoodParameters, rng: np.random.Generator
    ) -> LikelihoodParameters:
        """Replace the effects of a group term such as (alt | person) with those of new persons."""
        if self.design.group_effects is None:
            return parameters
        values = self.design.group_effects.resample_person_effects(
            parameters.structural_parameters, rng
        )
        return parameters._replace(structural_parameters=values)

    @property
    def _has_undrawn_levels(self) -> bool:
        group_effects = self.design.group_effects
        return bool(
            group_effects and self.new_level_count and group_effects.new_level_noise is None
        )

    @property
    def new_level_count(self) -> int:
        """The number of group effects whose levels the fitted data lack."""
        group_effects = self.design.group_effects
        return 0 if group_effects is None else len(group_effects.new_level_blocks)

    @property
    def group_count(self) -> int:
        return len(self.packed.group_offsets) - 1

    @cached_property
    def group_weight(self) -> FloatArray:
        """The factor on each group's log-likelihood: a survey weight in a panel, and otherwise 1.

        Only the `compute_weighted_` methods apply it. Without a panel, the tasks carry the weights.
        """
        return self.design.person_weight if self.is_panel else np.ones(self.group_count)

    @property
    def task_frequency(self) -> FloatArray:
        """How many times each task counts within its group."""
        return _get_task_frequency(self.design, self.is_panel)

    @property
    def subset_membership(self) -> FloatArray:
        """The 0/1 matrix (component, taste) of the subsets that `log_weight` refers to."""
        return build_subset_membership(self.taste_count, not self.is_panel)

    @cached_property
    def term_scale(self) -> FloatArray:
        """The typical magnitude of each term's nonzero values, sqrt(sum(x**4) / sum(x**2)).

        It is 1 for a 0/1 term, however rare. It is capped to limit the influence of outliers.
        """
        x = self.packed.dense_terms
        square_sum, quartic_sum = np.zeros((2, x.shape[1]))
        for first_cell in range(0, len(x), _CELLS_PER_CHUNK):
            squares = x[first_cell : first_cell + _CELLS_PER_CHUNK] ** 2
            square_sum = square_sum + squares.sum(0).sum(1)
            quartic_sum = quartic_sum + (squares**2).sum(0).sum(1)
        if not len(x):
            columns = self.packed.sparse_columns
            values = self.packed.sparse_values
            square_sum = np.bincount(columns, values**2, x.shape[1])
            quartic_sum = np.bincount(columns, values**4, x.shape[1])
        return np.minimum(
            np.sqrt(quartic_sum / (square_sum + TINY)), self.design.robust_moments.outlier_limits
        )

    def _prepare_arguments(
        self, parameters: LikelihoodParameters, groups: slice | None
    ) -> tuple[PackedDesign, FloatArray, FloatArray, FloatArray]:
        """Return the kernel arguments for `groups`, or for all groups, with validated shapes."""
        packed = self.packed
        if groups is not None:
            packed = packed._replace(
                group_offsets=packed.group_offsets[groups.start : groups.stop + 1]
            )
        coef, log_weight, structural_parameters = (
            np.require(array, float, ["C", "W"]) for array in parameters
        )

        # The kernels do not check bounds, so a wrong shape would read or write invalid memory.
        group_count = len(packed.group_offsets) - 1
        component_count = log_weight.shape[1]
        vector_count = component_count - len(packed.subset_pairs)
        structural_count = len(structural_parameters)
        lookups = self.design.lookups
        nesting = self.nesting
        group_effects = self.design.group_effects
        if group_effects and group_effects.fixed_parameters is not None:
            structural_parameters = np.append(structural_parameters, group_effects.fixed_parameters)
        elif group_effects:
            structural_count -= group_effects.parameter_count
        if (
            not {len(coef), len(log_weight)} <= {1, group_count}
            or structural_count < 0
            or coef.shape[1:] != (vector_count, packed.dense_terms.shape[1])
            or (len(packed.subset_pairs) and structural_count != 1)
            or (len(packed.utility_offset) + len(packed.lookup_table) and component_count != 1)
            or (lookups and structural_count != lookups.entries.shape[1])
            or (nesting and (structural_count, component_count) != (nesting.parameter_count, 1))
        ):
            raise ValueError(
                f"The shapes of coef {coef.shape}, log_weight {log_weight.shape} and "
                f"structural_parameters {structural_parameters.shape} do not fit these data."
            )
        if group_effects:
            structural_parameters = group_effects.append_new_levels(structural_parameters)
        return packed, coef, log_weight, structural_parameters

    def compute_group_loglik(self, parameters: LikelihoodParameters) -> FloatArray:
        """Return the log-likelihood of each group."""
        return parallel.compute_loglik(*self._prepare_arguments(parameters, None))

    def compute_person_loglik(self, parameters: LikelihoodParameters) -> FloatArray:
        """Return the log-likelihood of each person, whether or not the groups are persons."""
        if self.is_panel:
            return self.compute_group_loglik(parameters)
        task_loglik = (
            self.design.weight * self.compute_conditional_loglik(parameters)[self.packed_index.task]
        )
        return np.bincount(self.design.person, task_loglik)

    def compute_gradient(
        self, parameters: LikelihoodParameters, groups: slice | None = None
    ) -> LikelihoodGradient:
        """Return the log-likelihood and its gradient.

        If `groups` is given, both `parameters` and the result cover only those groups.
        """
        arguments = self._prepare_arguments(parameters, groups)
        loglik, d_coef, posterior, d_structural = parallel.compute_gradient(*arguments)
        d_structural = d_structural[: len(parameters.structural_parameters)]
        return LikelihoodGradient(loglik, d_coef, posterior, d_structural)

    def compute_weighted_gradient(
        self, parameters: LikelihoodParameters, groups: slice | None = None
    ) -> LikelihoodGradient:
        """Return `compute_gradient`, with each group's contribution multiplied by `group_weight`.

        The structural parameters of a panel model are constant, so their gradient is not weighted.
        """
        if not (self.is_panel and self.design.has_survey_weights):
            return self.compute_gradient(parameters, groups)

        weight = self.group_weight[groups or slice(None)]
        unweighted = self.compute_gradient(_broadcast_coef(parameters, len(weight)), groups)
        d_coef = _weight_groups(unweighted.coef, weight, len(parameters.coef))
        posterior = weight[:, None] * unweighted.posterior
        return LikelihoodGradient(
            weight * unweighted.loglik, d_coef, posterior, unweighted.structural_parameters
        )

    def compute_weighted_information(self, parameters: LikelihoodParameters) -> FloatArray:
        """Return `compute_information`, with each group's part multiplied by `group_weight`."""
        if not (self.is_panel and self.design.has_survey_weights):
            return self.compute_information(parameters)

        unweighted = self.compute_information(_broadcast_coef(parameters, self.group_count))
        return _weight_groups(unweighted, self.group_weight, len(parameters.coef))

    def condition_on_choices(self, parameters: LikelihoodParameters) -> LikelihoodParameters:
        """Replace `log_weight` with each person's log posterior probabilities of the components."""
        if parameters.log_weight.shape[1] == 1 or not self.is_panel:
            return parameters
        posterior = self.compute_gradient(parameters).posterior
        return parameters._replace(log_weight=np.log(posterior + TINY))

    def compute_information(self, parameters: LikelihoodParameters) -> FloatArray:
        """Return the expected information by coefficient vector: (len(coef), k, term, term)."""
        return parallel.compute_information(*self._prepare_arguments(parameters, None))

    def compute_conditional_loglik(
        self, parameters: LikelihoodParameters, groups: slice | None = None
    ) -> FloatArray:
        """Return each response's log-probability, given the same person's other responses.

        The result is in packed order. Index it with `packed_index.task` for the design's order.
        """
        arguments = self._prepare_arguments(parameters, groups)
        return entry_points.compute_pointwise(*arguments, True)[0].ravel()

    def get_packed_task_range(self, groups: slice) -> slice:
        """Return the range of packed task indices that belongs to `groups`."""
        return slice(*(self.packed.group_offsets[[groups.start, groups.stop]] * SIMD_WIDTH))

    def predict_probabilities(
        self, draws: Iterable[LikelihoodParameters]
    ) -> tuple[FloatArray, FloatArray]:
        """Return each row's probability and each response's log-probability.

        Both are averaged over `draws`, and over the effects of any new levels, on the probability
        scale. They are in the design's order.
        """
        log_probability_sum: Any = -np.inf
        cell_sum: Any = 0.0
        outside_sum: Any = 0.0
        draw_count = 0
        for likelihood, parameters in self._iter_new_level_draws(draws):
            task_loglik, cell_probability, outside_probability = entry_points.compute_pointwise(
                *likelihood._prepare_arguments(parameters, None), False
            )
            log_probability_sum = np.logaddexp(log_probability_sum, task_loglik)
            cell_sum = cell_sum + cell_probability
            outside_sum = outside_sum + outside_probability
            draw_count += 1

        probability = np.append(cell_sum, outside_sum)[self.packed_row_index] / draw_count
        log_probability = log_probability_sum.ravel()[self.packed_index.task] - np.log(draw_count)
        return probability, log_probability

    def _iter_new_level_draws(
        self, draws: Iterable[LikelihoodParameters]
    ) -> Iterator[tuple[Self, LikelihoodParameters]]:
        """Pair each of `draws` with a draw of the new levels' effects, unless those are given.

        If `draws` are fewer than `NEW_LEVEL_DRAW_COUNT`, they are repeated.
        """
        if not self._has_undrawn_levels:
            yield from ((self, parameters) for parameters in draws)
            return

        remaining_draws = iter(draws)
        first_draws = list(islice(remaining_draws, NEW_LEVEL_DRAW_COUNT))
        repeat_count = -(-NEW_LEVEL_DRAW_COUNT // len(first_draws))
        for index, parameters in enumerate(chain(repeat_count * first_draws, remaining_draws)):
            yield self.with_new_level_draw(index), parameters

    @cached_property
    def packed_row_index(self) -> IntArray:
        """The index of each design row in the result of `compute_packed_probabilities`."""
        row_index = self.packed_index.row
        outside_offset = self.packed.pack_table[-1, FIRST_CELL] * SIMD_WIDTH
        outside_index = (
            outside_offset
            + self.packed_index.task[offsets_to_group_indices(self.design.task_offsets)]
        )
        return np.where(row_index < 0, outside_index, row_index)

    @property
    def packed_size(self) -> int:
        """The length of the result of `compute_packed_probabilities`."""
        cell_count = self.packed.pack_table[-1, FIRST_CELL]
        return int(cell_count + len(self.packed.task_table)) * SIMD_WIDTH

    def compute_packed_probabilities(self, parameters: LikelihoodParameters) -> FloatArray:
        """Return the probabilities of all cells and then all outside options, in packed order."""
        arguments = self._prepare_arguments(parameters, None)
        return np.append(*entry_points.compute_pointwise(*arguments, False)[1:])

    def compute_log_sums(self, parameters: LikelihoodParameters) -> FloatArray:
        """Return the expected maximum utility, up to a constant, with shape (component, task)."""
        packed_log_sums = entry_points.compute_log_sums(*self._prepare_arguments(parameters, None))
        return packed_log_sums.reshape(len(packed_log_sums), -1)[:, self.packed_index.task]

    def _sample_components(
        self, parameters: LikelihoodParameters, rng: np.random.Generator
    ) -> LikelihoodParameters:
        """Draw one component for each group (Gumbel-max trick), and give it all the weight."""
        component_count = parameters.log_weight.shape[1]
        perturbed = parameters.log_weight + rng.gumbel(size=(self.group_count, component_count))
        is_sampled = perturbed.argmax(axis=1)[:, None] == np.arange(component_count)
        return parameters._replace(log_weight=np.where(is_sampled, 0.0, -np.inf))

    def sample_component_probabilities(
        self, parameters: LikelihoodParameters, rng: np.random.Generator
    ) -> FloatArray:
        """Draw one component for each person, and return each row's probability under it."""
        return self.predict_probabilities([self._sample_components(parameters, rng)])[0]

    def simulate_responses(
        self, parameters: LikelihoodParameters, rng: np.random.Generator
    ) -> IntArray:
        """Simulate responses (task, stage), each with as many stages as in the design."""
        likelihood = self
        if self._has_undrawn_levels:
            likelihood = self.with_new_level_noise(rng.standard_normal(self.new_level_count))
        design = likelihood.design
        sampled_parameters = self._sample_components(parameters, rng)
        if self.is_panel:
            parameters = sampled_parameters
        responses = design.responses.copy()
        probability = likelihood.predict_probabilities([parameters])[0]
        responses[:, 0] = design.sample_choices(probability, rng)

        # Each later stage is a choice among the alternatives that have not been chosen yet.
        first_rows = design.task_offsets[:-1]
        is_remaining = np.ones(len(design.unique_row_index), bool)
        for stage in range(1, responses.shape[1]):
            has_stage = responses[:, stage] >= 0
            is_remaining[(first_rows + responses[:, stage - 1])[has_stage]] = False
            stage_design = replace(
                design.select_rows(is_remaining),
                is_worst_stage=np.full(len(first_rows), design.has_worst_response),
            )
            chosen = stage_design.sample_choices(
                self.with_design(stage_design).predict_probabilities([parameters])[0], rng
            )
            chosen_rows = np.flatnonzero(is_remaining)[stage_design.task_offsets[:-1] + chosen]
            responses[has_stage, stage] = (chosen_rows - first_rows)[has_stage]
        return responses
