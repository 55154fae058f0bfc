"""The design matrix: the numeric form of choice data that every model and estimator reads."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from choicezoo.data.validation import validate_table_size
from choicezoo.design import matrix_operations
from choicezoo.design.group_effects import GroupEffectIndex
from choicezoo.design.outliers import compute_mean_and_sd, discount_outlying_rows
from choicezoo.design.robust_moments import PRIOR_VERSION, RobustMoments
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

INTERCEPT = "Intercept"
_DENSE_CHUNK_ELEMENTS = 200_000  # small enough for a chunk to stay in the CPU cache
_MIN_CHUNK_TASKS = 256
_MAX_PARTIAL_SUM_COUNT = 8  # thread jobs per Gram matrix; each retains only its partial sum
_SPARSE_CHUNK_ROWS = 50_000  # CSR products add sequentially, so longer sums lose precision


@dataclass(frozen=True, eq=False)
class PersonCovariates:
    """Person-level regressors, from a model's `covariates=` and `membership=` formulas.

    A matrix with a single row is broadcast to all persons. The defaults describe a model with
    neither formula.

    Attributes
    ----------
    covariates : (person, covariate term)
        Regressors of the population mean of the coefficients, minus `covariate_means`.
    membership : (person, membership term)
        Regressors of the class membership probabilities. The first column is the intercept.
    covariate_terms, membership_terms
        The column names of `covariates` and `membership`.
    formula_terms
        Maps each `covariates=` formula to the names of the terms that it generates.
    covariate_means : (covariate term,)
        The weighted means of the covariates over the persons of the training data.
    weight : (person,) or None
        The survey weight of each person. None unless the data have survey weights.
    prior_version
        The version of the default priors. A saved result keeps the version that it was fitted with.
    """

    covariates: FloatArray = field(default_factory=lambda: np.zeros((1, 0)))
    membership: FloatArray = field(default_factory=lambda: np.ones((1, 1)))
    covariate_terms: tuple[str, ...] = ()
    membership_terms: tuple[str, ...] = (INTERCEPT,)
    formula_terms: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    covariate_means: FloatArray = field(default_factory=lambda: np.zeros(0))
    weight: FloatArray | None = None
    prior_version: int = PRIOR_VERSION

    @cached_property
    def covariate_sd(self) -> FloatArray:
        """The standard deviation of each covariate, with outliers discounted."""
        return self._compute_moments(self.covariates)[1]

    @cached_property
    def membership_moments(self) -> tuple[FloatArray, FloatArray]:
        """The mean and standard deviation of each membership term other than the intercept.

        Outliers are discounted.
        """
        return self._compute_moments(self.membership[:, 1:])

    def _compute_moments(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        weight: FloatArray = np.ones(len(values))
        if self.prior_version > 1:
            weight = discount_outlying_rows(values, weight)[0]
        return compute_mean_and_sd(values, weight)

    @property
    def has_regressors(self) -> bool:
        """Whether there is any regressor besides the membership intercept."""
        return self.covariates.shape[1] + self.membership.shape[1] > 1

    def select_persons(self, person_indices: slice | IntArray) -> PersonCovariates:
        """Return the regressors of the persons in `person_indices`."""
        if not self.has_regressors:
            return self

        covariates = self.covariates
        if len(covariates) != 1:
            covariates = covariates[person_indices]
        membership = self.membership
        if len(membership) != 1:
            membership = membership[person_indices]
        weight = None if self.weight is None else self.weight[person_indices]
        return replace(self, covariates=covariates, membership=membership, weight=weight)


class LookupAxes(NamedTuple):
    """The layout of the lookup values in a likelihood's `structural_parameters`.

    That vector holds an effect for each of `items`, one effect for any unseen item, and then the
    cells of a two-dimensional table of weights in row-major order.

    Attributes
    ----------
    items
        The labels of the items that have an effect.
    row_edges, column_edges : (bucket,)
        The upper edges of the buckets along each axis of the table.
    anchors
        For each axis, the index of the reference bucket, whose log weight is fixed at 0.
    """

    items: pd.Index
    row_edges: FloatArray
    column_edges: FloatArray
    anchors: tuple[int, int] = (0, 0)

    @property
    def edges(self) -> tuple[FloatArray, FloatArray]:
        """The upper bucket edges of both axes."""
        return self.row_edges, self.column_edges


class LookupIndex(NamedTuple):
    """The elements of `structural_parameters` that each unique row's utility reads.

    A row's utility gains its item's effect, plus the log of a weighted sum of table cells.

    Attributes
    ----------
    item : (unique row,)
        The index of the row's item effect.
    entries : (unique row, structural parameter)
        The weights of the row's sum over table cells.
    axes
        The layout of `structural_parameters`.
    """

    item: IntArray
    entries: csr_array
    axes: LookupAxes

    def select_rows(self, unique_rows: IntArray) -> LookupIndex:
        """Return the lookups of the rows in `unique_rows`."""
        return LookupIndex(self.item[unique_rows], self.entries[unique_rows], self.axes)


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The values of a utility formula's terms, with the task structure and the responses.

    A *row* is one available alternative of one task. Rows are sorted by person, task and
    alternative as in `TaskIndex`, whose index arrays this class shares. On binary data each task
    has one row. A *unique row* is a row of `matrix`. Several rows may refer to one unique row, so
    that each item of a catalog is stored once, but `matrix` is not guaranteed to be free of
    duplicates (see `deduplicate_rows`). The linear utilities by row are::

        (design.matrix @ coef)[design.unique_row_index]

    Derived statistics are cached on the instance, and `dataclasses.replace` discards the cache.

    Attributes
    ----------
    terms
        The name of each column of `matrix`, such as "price" or "alt[bus]".
    matrix : (unique row, term)
        The term values in the user's units, as a dense array or a CSR array.
    unique_row_index : (row,)
        Each row's index into `matrix`, `offset`, `lookups` and `group_effects`.
    alt : (row,)
        Each row's index into `alts`.
    alts
        The labels of the alternatives. An outside option comes first.
    task_offsets : (task + 1,)
        Task `t` has the rows `task_offsets[t]:task_offsets[t + 1]`.
    person : (task,)
        Each task's index into `persons`, in nondecreasing order.
    persons
        The labels of the persons. Without a person column, each task is a separate person.
    chosen : (task,) or None
        The index of the chosen row within its task. On binary data, 0 is a positive response and
        -1 is a negative one. None if the data have no responses.
    weight : (task,)
        Frequency weights, or survey weights whose positive values have a mean of 1.
    is_binary
        Whether each task is a binary choice about one item, rather than a choice set.
    has_outside_option
        Whether the first row of each task is an outside option, whose terms are all 0.
    later_responses : (task, stage - 1) or None
        The within-task indices of the alternatives ranked second, third and so on, or of the worst
        alternative. -1 pads a shorter response. None if each task has a single choice.
    has_worst_response
        Whether `later_responses` holds the worst alternative, rather than the next best.
    person_covariates
        The person-level regressors.
    is_worst_stage : (task,) or None
        Whether the task asks for the worst alternative. Only `expand_stages` sets it.
    offset : (unique row,) or None
        The utility correction for sampled alternatives: the log of the number of alternatives
        that the row represents.
    lookups
        The index of the item effects and table weights, for models that have them.
    has_survey_weights
        Whether `weight` holds survey weights, rather than frequencies.
    term_groups
        For each term, the formula term that generated it, such as "alt" for "alt[bus]".
    group_effects
        The index of the effects of the utility's group terms, if it has any.
    """

    terms: tuple[str, ...]
    matrix: matrix_operations.Matrix
    unique_row_index: IntArray
    alt: IntArray
    alts: pd.Index
    task_offsets: IntArray
    person: IntArray
    persons: pd.Index
    chosen: IntArray | None
    weight: FloatArray
    is_binary: bool
    has_outside_option: bool = False
    later_responses: IntArray | None = None
    has_worst_response: bool = False
    person_covariates: PersonCovariates = field(default_factory=PersonCovariates)
    is_worst_stage: BoolArray | None = None
    offset: FloatArray | None = None
    lookups: LookupIndex | None = None
    has_survey_weights: bool = False
    term_groups: tuple[str, ...] = ()
    group_effects: GroupEffectIndex | None = None

    @property
    def has_zero_utility_option(self) -> bool:
        """Whether an option with utility 0 identifies the level of all other utilities."""
        return self.is_binary or self.has_outside_option

    @property
    def responses(self) -> IntArray:
        """`chosen` followed by `later_responses`, with shape (task, stage).

        The first column is 0 if `chosen` is None.
        """
        first_responses = np.zeros_like(self.person) if self.chosen is None else self.chosen
        if self.later_responses is None:
            return first_responses[:, None]
        return np.column_stack([first_responses, self.later_responses])

    def with_responses(self, responses: IntArray) -> DesignMatrix:
        """Return a copy with `responses`, which has shape (task, stage)."""
        later_responses = None if self.later_responses is None else responses[:, 1:]
        return replace(self, chosen=responses[:, 0], later_responses=later_responses)

    @cached_property
    def dense_matrix(self) -> FloatArray:
        """`matrix` as a dense array. Prefer `get_rows` and `get_columns`, which bound memory."""
        if isinstance(self.matrix, csr_array):
            validate_table_size(self.unique_row_count, len(self.terms), "This calculation")
        return matrix_operations.to_dense(self.matrix)

    @property
    def unique_row_count(self) -> int:
        """The number of rows of `matrix`."""
        return int(self.matrix.shape[0])

    def get_rows(self, row_indices: IntArray | slice) -> FloatArray:
        """Return the term values of `row_indices` as a dense array of shape (row, term)."""
        return matrix_operations.to_dense(self.matrix[self.unique_row_index[row_indices]])

    def get_columns(self, term_indices: IntArray | int) -> FloatArray:
        """Return the columns `term_indices` of `matrix` as a dense array, by unique row."""
        return matrix_operations.to_dense(self.matrix[:, term_indices])

    @cached_property
    def gram(self) -> FloatArray:
        """The weighted second moments of the terms, with shape (term, term).

        They are taken about 0 on binary data, and about each task's mean on choice sets. So
        `coef @ gram @ coef` is the mean square of the utility variation that affects choices,
        whatever the terms' units. Priors, step limits and distances between coefficients are
        defined through `robust_moments.gram`, which discounts outliers.
        """
        if self.is_binary:
            weight = np.bincount(self.unique_row_index, self.weight, self.unique_row_count)
            return np.asarray(
                matrix_operations.compute_weighted_gram(self.matrix, weight) / weight.sum()
            )
        if isinstance(self.matrix, csr_array):
            return self._compute_sparse_gram(self.matrix)

        task_count = len(self.weight)
        element_count = len(self.unique_row_index) * len(self.terms)
        tasks_per_chunk = max(
            _DENSE_CHUNK_ELEMENTS * task_count // (element_count + 1), _MIN_CHUNK_TASKS
        )

        def compute_chunk_gram(first_task: Any) -> FloatArray:
            row_offsets = self.task_offsets[first_task : first_task + tasks_per_chunk + 1]
            values = self.get_rows(slice(row_offsets[0], row_offsets[-1]))
            task_sizes = np.diff(row_offsets)
            first_rows = row_offsets[:-1] - row_offsets[0]
            task_weight = self.weight[first_task : first_task + tasks_per_chunk]

            # Subtracting the first row gives exactly 0 for a term that is constant within tasks.
            values -= values[first_rows].repeat(task_sizes, axis=0)
            task_means = np.add.reduceat(values, first_rows) / task_sizes[:, None]
            values -= task_means.repeat(task_sizes, axis=0)
            values *= np.sqrt(task_weight / task_sizes).repeat(task_sizes)[:, None]
            return np.asarray(values.T @ values)

        chunk_starts = np.arange(0, task_count, tasks_per_chunk)
        batches = np.array_split(chunk_starts, min(len(chunk_starts), _MAX_PARTIAL_SUM_COUNT))
        partial_sums = map_in_threads(lambda batch: sum(map(compute_chunk_gram, batch)), batches)
        return np.asarray(sum(partial_sums) / self.weight.sum())

    def _compute_sparse_gram(self, matrix: csr_array) -> FloatArray:
        gram = np.zeros((len(self.terms), len(self.terms)))
        chunk_count = min(-(-len(self.unique_row_index) // _SPARSE_CHUNK_ROWS), len(self.weight))
        for task_indices in np.array_split(np.arange(len(self.weight)), chunk_count):
            task_offsets, row_indices = concatenate_ranges(self.task_offsets, task_indices)
            chunk = matrix[self.unique_row_index[row_indices]]
            gram += matrix_operations.compute_within_task_gram(
                chunk, task_offsets, self.weight[task_indices]
            )
        return np.asarray(gram / self.weight.sum())

    @cached_property
    def mean(self) -> FloatArray:
        """The weighted mean of each term over all rows."""
        weight = np.bincount(
            self.unique_row_index,
            self.weight[offsets_to_group_indices(self.task_offsets)],
            self.unique_row_count,
        )
        return np.asarray(weight @ self.matrix / weight.sum())

    @cached_property
    def robust_moments(self) -> RobustMoments:
        """The moments of the terms with outliers discounted."""
        return RobustMoments(self)

    @property
    def term_scale(self) -> FloatArray:
        """The root mean square of each term, from `robust_moments.gram`."""
        return self.robust_moments.term_scale

    @property
    def attribute_moments(self) -> tuple[FloatArray, FloatArray]:
        """The mean and standard deviation of each term, with outliers discounted."""
        return self.robust_moments.attribute_moments

    @cached_property
    def person_offsets(self) -> IntArray:
        """The index of each person's first task, followed by the task count."""
        return sizes_to_offsets(np.bincount(self.person))

    @cached_property
    def person_weight(self) -> FloatArray:
        """Each person's mean survey weight over tasks with a positive weight.

        It is 1 for every person if the data have no survey weights.
        """
        person_count = len(self.persons)
        if not self.has_survey_weights:
            return np.ones(person_count)
        task_counts = np.bincount(self.person, self.weight > 0, person_count)
        return np.bincount(self.person, self.weight, person_count) / task_counts.clip(1)

    @property
    def likelihood_power(self) -> float:
        """The exponent of the likelihood in the posterior.

        Unequal survey weights with a mean of 1 overstate the information about each item or group
        effect, which would inflate the effects' standard deviation. Kish's factor corrects for it.
        """
        if not self.has_survey_weights or (self.lookups is None and self.group_effects is None):
            return 1.0
        return float(self.weight.sum() / (self.weight**2).sum())

    def find_distinct_tasks(self, person: IntArray) -> tuple[IntArray, IntArray]:
        """Group each person's identical binary choices, given a `person` index for each task.

        Return one representative task for each group, and the group index of each task. On choice
        sets, each task is a separate group.
        """
        if not self.is_binary or self.unique_row_count == len(self.unique_row_index):
            return np.arange(len(person)), np.arange(len(person))

        response = 0 if self.chosen is None else self.chosen + 1
        group_key = (person * self.unique_row_count + self.unique_row_index) * 2 + response
        if self.has_survey_weights:  # leave-one-out treats tasks with different weights differently
            unique_weights, weight_code = np.unique(self.weight, return_inverse=True)
            group_key = group_key * len(unique_weights) + weight_code
        return np.unique(group_key, return_index=True, return_inverse=True)[1:]

    def select_tasks(
        self, task_indices: IntArray, person: IntArray, weight: FloatArray
    ) -> DesignMatrix:
        """Return the tasks in `task_indices`, which may repeat, assigned to new persons.

        `person` and `weight` have one element for each selected task. `person` must count up from
        0. Each new person inherits the covariates that belong to their first task.
        """
        task_offsets, row_indices = concatenate_ranges(self.task_offsets, task_indices)
        unique_rows, unique_row_index = np.unique(
            self.unique_row_index[row_indices], return_inverse=True
        )
        first_tasks = task_indices[np.unique(person, return_index=True)[1]]
        return replace(
            self,
            matrix=self.matrix[unique_rows],
            offset=None if self.offset is None else self.offset[unique_rows],
            lookups=None if self.lookups is None else self.lookups.select_rows(unique_rows),
            group_effects=self.group_effects and self.group_effects.select_rows(unique_rows),
            unique_row_index=unique_row_index,
            alt=self.alt[row_indices],
            task_offsets=task_offsets,
            person=person,
            persons=pd.RangeIndex(person[-1] + 1),
            chosen=None if self.chosen is None else self.chosen[task_indices],
            weight=weight,
            later_responses=None
            if self.later_responses is None
            else self.later_responses[task_indices],
            person_covariates=self.person_covariates.select_persons(self.person[first_tasks]),
        )

    def select_rows(self, row_mask: BoolArray) -> DesignMatrix:
        """Return the same tasks with only the rows in `row_mask`, and without responses."""
        task_sizes = np.add.reduceat(row_mask, self.task_offsets[:-1], dtype=np.int64)
        return replace(
            self,
            unique_row_index=self.unique_row_index[row_mask],
            alt=self.alt[row_mask],
            task_offsets=sizes_to_offsets(task_sizes),
            chosen=None,
            later_responses=None,
        )

    def expand_stages(self) -> tuple[DesignMatrix, IntArray]:
        """Explode each ranking or best-worst response into a sequence of single choices.

        Each stage becomes a task over the alternatives that no earlier stage chose. Return that
        design, and the index of the original task of each of its tasks. All first stages come
        first, so they keep their task and row indices.
        """
        if self.later_responses is None or self.chosen is None:
            return self, np.arange(len(self.person))

        responses = self.responses
        stage_numbers = np.arange(1 + self.later_responses.shape[1])

        # The stage at which each row is chosen, or the stage count if it never is.
        chosen_stage = np.full(len(self.unique_row_index), len(stage_numbers))
        task, stage = np.nonzero(responses >= 0)
        chosen_stage[self.task_offsets[task] + responses[task, stage]] = stage

        # A later stage with only one remaining alternative carries no information.
        has_competitors = np.diff(self.task_offsets)[:, None] - stage_numbers > 1
        is_informative = (responses >= 0) & (has_competitors | (stage_numbers == 0))
        stage, task = np.nonzero(is_informative.T)

        task_offsets, row_indices = concatenate_ranges(self.task_offsets, task)
        stages_until_chosen = (
            chosen_stage[row_indices] - stage[offsets_to_group_indices(task_offsets)]
        )
        repeated_design = replace(
            self,
            unique_row_index=self.unique_row_index[row_indices],
            alt=self.alt[row_indices],
            task_offsets=task_offsets,
        )
        is_remaining = stages_until_chosen >= 0
        design = repeated_design.select_rows(is_remaining)
        chosen = np.flatnonzero(stages_until_chosen[is_remaining] == 0) - design.task_offsets[:-1]

        design = replace(
            design,
            chosen=chosen,
            person=self.person[task],
            weight=self.weight[task],
            is_worst_stage=(stage > 0) & self.has_worst_response,
        )
        return design, task

    def with_weights(self, weight: FloatArray) -> DesignMatrix:
        """Return a copy with another task `weight` but the same moments, and so the same priors."""
        design = replace(self, weight=weight)
        # Fill the cache.
        vars(design).update(gram=self.gram, mean=self.mean, robust_moments=self.robust_moments)
        return design

    def with_group_effects(self, group_effects: GroupEffectIndex | None) -> DesignMatrix:
        """Return a copy with other `group_effects`, which keeps the cached statistics."""
        design = copy(self)
        vars(design)["group_effects"] = group_effects
        return design

    @property
    def has_person_effects(self) -> bool:
        """Whether a group term has the person column in its factor, as in (alt | person)."""
        return self.group_effects is not None and self.group_effects.has_person_effects

    def with_fixed_group_parameters(self, values: FloatArray | None) -> DesignMatrix:
        """Return a copy whose group parameters are the constants `values`, or free if None."""
        assert self.group_effects is not None
        return self.with_group_effects(replace(self.group_effects, fixed_parameters=values))

    def with_person_covariates(self, **changes: Any) -> DesignMatrix:
        """Return a copy with the fields of `person_covariates` in `changes` replaced."""
        design = replace(self, person_covariates=replace(self.person_covariates, **changes))
        vars(design)["gram"] = self.gram
        return design

    def deduplicate_rows(self) -> DesignMatrix:
        """Return an equivalent design whose dense `matrix` has no duplicate rows."""
        if self.group_effects is not None:  # rows with equal terms may differ in their levels
            return self

        # Adding 0.0 turns -0.0 into 0.0, so that equal rows have equal bytes.
        matrix = np.ascontiguousarray(self.dense_matrix + 0.0)
        row_bytes = matrix.view(f"V{matrix.itemsize * matrix.shape[1]}").ravel()
        _, first_rows, inverse = np.unique(row_bytes, return_index=True, return_inverse=True)
        return replace(
            self, matrix=matrix[first_rows], unique_row_index=inverse[self.unique_row_index]
        )

    def sample_choices(self, probability: FloatArray, rng: np.random.Generator) -> IntArray:
        """Draw a choice for each task, coded as in `chosen`, from the `probability` of each row."""
        if self.is_binary:
            return np.where(rng.random(len(probability)) < probability, 0, -1)
        return self.find_best_rows(probability / rng.exponential(size=len(probability)))

    def encode_choices(self, chosen: IntArray) -> IntArray:
        """Convert `chosen` to indices into `alts`, or to 1 and 0 on binary data."""
        return chosen + 1 if self.is_binary else self.alt[self.task_offsets[:-1] + chosen]

    def find_best_rows(self, score: FloatArray) -> IntArray:
        """Return the within-task index of each task's first row with the highest `score`."""
        first_rows = self.task_offsets[:-1]
        task = offsets_to_group_indices(self.task_offsets)
        row_count = len(task)
        is_maximum = score == np.maximum.reduceat(score, first_rows)[task]
        candidate_rows = np.where(is_maximum, np.arange(row_count), row_count)
        return np.minimum.reduceat(candidate_rows, first_rows) - first_rows
