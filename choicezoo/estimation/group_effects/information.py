"""The information about group effects under a logit, from the probabilities of the rows.

With Z (unique row, effect) for the effects' multipliers and X (unique row, term) for the terms, the
information about the utilities of the unique rows is W = sum over tasks of w (diag(p) - p p').
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import block_array, csr_array, diags_array
from scipy.sparse.csgraph import connected_components

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.group_effects import GroupEffectIndex
from choicezoo.design.matrix_operations import Matrix, compute_weighted_gram, to_dense
from choicezoo.utils.numerics import TINY
from choicezoo.utils.ragged import offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import FloatArray, IntArray

# A connected component keeps its covariance matrix if its size is within the first range, and its
# size times the number of multipliers is within the second limit.
_COMPONENT_SIZE_RANGE = (16, 1000)
_MAX_COMPONENT_OPERATIONS = 10_000_000


@dataclass(frozen=True, eq=False)
class EffectDesign:
    """A design with group effects, in which each stage of a response is a task."""

    stages: DesignMatrix
    index: GroupEffectIndex

    @classmethod
    def from_design(cls, design: DesignMatrix) -> Self:
        """Expand the stages of `design`, which must have group effects and no new levels."""
        assert design.group_effects is not None
        return cls(design.expand_stages()[0], design.group_effects)

    @cached_property
    def row_tasks(self) -> IntArray:
        """The task index of each row."""
        return offsets_to_group_indices(self.stages.task_offsets)

    @cached_property
    def row_weight(self) -> FloatArray:
        """The weight of each row's task."""
        return self.stages.weight[self.row_tasks]

    @cached_property
    def row_sign(self) -> FloatArray:
        """The sign of each row's utility, which is -1 where the worst alternative is chosen."""
        if self.stages.is_worst_stage is None:
            return np.ones(1)
        return np.where(self.stages.is_worst_stage, -1.0, 1.0)[self.row_tasks]

    @cached_property
    def is_chosen(self) -> FloatArray:
        """Whether each row is chosen, as 0 or 1."""
        chosen = self.stages.chosen
        assert chosen is not None
        indicators = np.zeros(len(self.row_tasks))
        indicators[(self.stages.task_offsets[:-1] + chosen)[chosen >= 0]] = 1
        return indicators

    def sum_by_unique_row(self, values: FloatArray) -> FloatArray:
        """Sum `values` (row,) within each unique row."""
        return np.bincount(self.stages.unique_row_index, values, self.stages.unique_row_count)

    def create_task_matrix(self, values: FloatArray) -> csr_array:
        """Return the matrix (task, unique row) of `values` (row,)."""
        stages = self.stages
        shape = (len(stages.weight), stages.unique_row_count)
        return csr_array((values, stages.unique_row_index, stages.task_offsets), shape, copy=True)

    def sum_by_cluster(self, task_clusters: IntArray, values: FloatArray) -> csr_array:
        """Return the sums (cluster, unique row) of `values` (row,), given each task's cluster."""
        indices = (task_clusters[self.row_tasks], self.stages.unique_row_index)
        return csr_array((values, indices), (task_clusters.max() + 1, self.stages.unique_row_count))

    def compute_row_scores(self, probability: FloatArray) -> FloatArray:
        """Return the gradient of a logit's log-likelihood in the utility of each row."""
        return self.row_weight * self.row_sign * (self.is_chosen - probability)

    @cached_property
    def components(self) -> tuple[list[IntArray], bool]:
        """The sets of effects that have a joint covariance, and whether no task spans two sets.

        Each array (set, member) holds the sets of one size. A set is a connected component of the
        effects that share a task, or a single effect of a component that is too large.
        """
        incidence = abs(self.index.matrix)
        if not self.stages.is_binary:
            incidence = self.create_task_matrix(np.ones(len(self.row_tasks))) @ incidence
        effect_count = incidence.shape[1]
        graph = block_array([[csr_array((effect_count, effect_count)), None], [incidence, None]])
        graph.resize(graph.shape[0], graph.shape[0])
        labels = connected_components(graph, directed=False)[1][:effect_count]

        multiplier_count = max(incidence.nnz, self.index.matrix.nnz, 1)
        max_size = np.clip(_MAX_COMPONENT_OPERATIONS // multiplier_count, *_COMPONENT_SIZE_RANGE)
        sizes = np.bincount(labels)[labels]
        is_complete = bool(sizes.max() <= max_size)
        sizes[sizes > max_size] = 1
        order = np.lexsort((labels, sizes))
        unique_sizes, counts = np.unique(sizes, return_counts=True)
        parts = np.split(order, sizes_to_offsets(counts)[1:-1])
        sets: list[IntArray] = [
            part.reshape(-1, size) for part, size in zip(parts, unique_sizes, strict=True)
        ]
        return sets, is_complete

    def assemble_blocks(self, blocks: Sequence[FloatArray]) -> csr_array:
        """Return the matrix (effect, effect) of `blocks` (set, member, member), by `components`."""
        entries = [
            [array.ravel() for array in np.broadcast_arrays(block, sets[..., None], sets[:, None])]
            for block, sets in zip(blocks, self.components[0], strict=True)
        ]
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return csr_array((values, (rows, columns)))


class EffectInformation(NamedTuple):
    """The negative Hessian of a log-likelihood in the effects and a shift of the coefficients.

    Attributes
    ----------
    blocks
        That of the effects (set, member, member), for each array of `EffectDesign.components`.
    multiply
        Multiplies that of the effects by vectors (effect, column), including between sets.
    cross, terms
        The shapes are (effect, term) and (term, term).
    logit
        The information of a logit with the same probabilities.
    ratio : (effect,)
        The size of the information about the effect's block, relative to the logit's.
    """

    blocks: list[FloatArray]
    multiply: Callable[[FloatArray], FloatArray]
    cross: FloatArray
    terms: FloatArray
    logit: LogitInformation
    ratio: FloatArray


class LogitInformation:
    """The products with W, at the `probability` of each row of `design`.

    Attributes
    ----------
    row_curvature : (unique row,), the diagonal part of W.
    task_effects, task_terms : each task's mean of Z and of X under p. They are empty on binary
        choices, where W is diagonal.
    """

    def __init__(self, design: EffectDesign, probability: FloatArray) -> None:
        self.design = design
        self.probability = probability
        self.multipliers = design.index.matrix
        stages = design.stages
        self.row_mass = design.row_weight * probability
        if stages.is_binary:
            self.row_mass *= 1 - probability
            self.task_matrix = csr_array((0, stages.unique_row_count))
            self.task_weight: FloatArray = np.zeros(0)
        else:
            self.task_matrix = design.create_task_matrix(probability)
            self.task_weight = stages.weight
        self.row_curvature = design.sum_by_unique_row(self.row_mass)
        self.task_effects = self.task_matrix @ self.multipliers

    @cached_property
    def task_terms(self) -> Matrix:
        return self.task_matrix @ self.design.stages.matrix

    def _weight_effects(self) -> tuple[csr_array, csr_array]:
        """Return the transposes of Z and of `task_effects`, with weighted columns."""
        return (
            self.multipliers.T @ diags_array(self.row_curvature),
            self.task_effects.T @ diags_array(self.task_weight),
        )

    @cached_property
    def term_information(self) -> FloatArray:
        """X'WX, with shape (term, term)."""
        row_part = compute_weighted_gram(self.design.stages.matrix, self.row_curvature)
        return row_part - compute_weighted_gram(self.task_terms, self.task_weight)

    @cached_property
    def cross_information(self) -> FloatArray:
        """Z'WX, with shape (effect, term)."""
        by_row, by_task = self._weight_effects()
        return to_dense(by_row @ self.design.stages.matrix) - to_dense(by_task @ self.task_terms)

    @cached_property
    def effect_diagonal(self) -> FloatArray:
        """The diagonal of Z'WZ."""
        row_part = self.row_curvature @ self.multipliers.power(2)
        return np.asarray(row_part - self.task_weight @ self.task_effects.power(2)).clip(0)

    @property
    def skewness(self) -> FloatArray:
        """The derivative (effect,) of the logarithm of `effect_diagonal` in the effect itself."""
        design = self.design
        row_mass = self.row_mass * design.row_sign
        if design.stages.is_binary:
            row_mass *= 1 - 2 * self.probability
        cumulant = design.sum_by_unique_row(row_mass) @ self.multipliers.power(3)
        if not design.stages.is_binary:
            task_mass = np.add.reduceat(row_mass, design.stages.task_offsets[:-1])
            mean_square = self.task_matrix @ self.multipliers.power(2)
            means = self.task_effects
            cumulant += task_mass @ (2 * means.power(3) - 3 * means.multiply(mean_square))
        # Rounding error dominates where an effect barely changes any probability.
        limit = abs(self.multipliers).max(axis=0).toarray()
        return np.asarray((cumulant / (self.effect_diagonal + TINY)).clip(-limit, limit))

    @cached_property
    def component_information(self) -> list[FloatArray]:
        """The blocks (set, member, member) of Z'WZ, for each array of `design.components`."""
        blocks = []
        for members in self.design.components[0]:
            size = members.shape[1]
            if size == 1:
                blocks.append(self.effect_diagonal[members][..., None])
                continue
            by_row, by_task = (matrix[members.ravel()] for matrix in self._weight_effects())
            product = (by_row @ self.multipliers - by_task @ self.task_effects).tocoo()
            member_indices = np.empty(self.multipliers.shape[1], np.int64)
            member_indices[members] = np.arange(size)
            block = np.zeros((members.size, size))
            block[product.row, member_indices[product.col]] = product.data
            blocks.append(block.reshape(-1, size, size))
        return blocks

    def multiply(self, vectors: FloatArray) -> FloatArray:
        """Return Z'WZ @ `vectors` (effect, column)."""
        row_values = self.row_curvature[:, None] * (self.multipliers @ vectors)
        task_values = self.task_weight[:, None] * (self.task_effects @ vectors)
        return np.asarray(self.multipliers.T @ row_values - self.task_effects.T @ task_values)

    def to_effect_information(self, block_ratio: FloatArray | None = None) -> EffectInformation:
        """Return the information, with that about each block multiplied by `block_ratio`."""
        index = self.design.index
        ratio = (
            np.ones(index.effect_count) if block_ratio is None else block_ratio[index.effect_blocks]
        )
        scale = np.sqrt(ratio)[:, None]
        components = zip(self.design.components[0], self.component_information, strict=True)
        return EffectInformation(
            [scale[members] * block * scale[members].mT for members, block in components],
            lambda vectors: scale * self.multiply(scale * vectors),
            scale * self.cross_information,
            self.term_information,
            self,
            ratio,
        )

    def compute_variance_offsets(self, covariance: csr_array) -> FloatArray:
        """Return the utility (unique row,) that averages the probabilities over `covariance`.

        For the effects' errors e, it is half the variance of e[row] - sum(p * e) over the task, up
        to a constant by task (Knowles and Minka, 2011). A unique row has the mean of its rows.
        """
        design = self.design
        unique_rows = design.stages.unique_row_index
        variance = (self.multipliers @ covariance).multiply(self.multipliers).sum(axis=1)
        if design.stages.is_binary:
            offsets = variance[unique_rows] * (0.5 - self.probability)
        else:
            entries = self.multipliers[unique_rows].tocoo()
            task_covariance = (self.task_effects @ covariance).sorted_indices()
            products = entries.data * task_covariance[design.row_tasks[entries.row], entries.col]
            offsets = variance[unique_rows] / 2 - np.bincount(
                entries.row, products, len(unique_rows)
            )
        total = design.sum_by_unique_row(self.row_mass * design.row_sign * offsets)
        return total / (self.row_curvature + TINY)
