"""Simulate market shares by integrating choice probabilities over the population distribution.

Elasticities, scenarios and demand all evaluate the model here, with its likelihood kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import block_diag, csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.population import QMC_DRAW_COUNT
from choicezoo.postestimation.design_rows import stack_unique_rows
from choicezoo.postestimation.market import Market
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.utils.ragged import sizes_to_offsets
from choicezoo.utils.typing import FloatArray

# A market is replicated beyond this many rows only to reach `_MIN_SIMULATED_PERSONS`.
_MAX_REPLICATED_ROWS = 250_000
_MIN_SIMULATED_PERSONS = 256
_MAX_BATCH_ELEMENTS = 3_000_000  # rows x terms in one batch, small enough to stay in cache
_MIN_ELEMENTS_PER_ROW = 8  # assumed in sizing a batch, however few terms there are


def choose_replicate_count(parameter_draws: ParameterDraws, design: DesignMatrix) -> int:
    """Choose the number of simulated persons (replicates) for each person in the market."""
    if not parameter_draws.has_person_coefficients:
        return 1

    person_weights = np.bincount(design.person, design.weight)
    effective_person_count = person_weights.sum() ** 2 / (person_weights @ person_weights)

    def count_replicates(simulated_person_count: int) -> int:
        return int(np.ceil(simulated_person_count / effective_person_count - 1e-9))

    target_count = min(
        count_replicates(QMC_DRAW_COUNT), _MAX_REPLICATED_ROWS // len(design.unique_row_index)
    )
    min_count = min(
        count_replicates(_MIN_SIMULATED_PERSONS), _MIN_SIMULATED_PERSONS // len(person_weights)
    )
    return int(max(target_count, min_count, 1))


def check_market_support(design: DesignMatrix) -> None:
    """Raise `ValueError` if `design` has lookup terms or sampled alternatives."""
    if design.lookups is not None:
        raise ValueError(
            "Markets do not cover qualities and curves. Call predict on the changed data, or "
            "fit MNL."
        )
    if design.offset is not None:
        raise ValueError("A market needs all of its alternatives. Pass data.unsampled().")


class MarketSimulator:
    """The likelihood of several variants of one market, replicated over simulated persons.

    All `variants` must have the same persons. One replicate is the concatenation of their rows.
    Log-sums require `keeps_utility_levels`. Each `level_draw` argument is the index of a draw of
    the effects of any new levels.

    Attributes
    ----------
    replicate_count
        The number of simulated persons for each person in the market.
    person_count
        The total number of simulated persons.
    task_person_index
        The simulated person of each task, with shape (replicate * task,).
    person_covariates
        The covariates of the simulated persons.
    has_new_levels
        Whether a group term has a level that the fitted data lack.
    """

    def __init__(
        self,
        market: Market,
        variants: Sequence[DesignMatrix],
        replicate_count: int,
        *,
        keeps_utility_levels: bool = False,
    ) -> None:
        first_variant = variants[0]
        self.replicate_count = replicate_count
        check_market_support(first_variant)

        # Variants may share a matrix, which is then stored once.
        sources = {id(variant.matrix): variant for variant in variants}
        row_counts = np.array([source.unique_row_count for source in sources.values()])
        offsets = dict(zip(sources, sizes_to_offsets(row_counts), strict=False))
        unique_row_index = np.concatenate(
            [variant.unique_row_index + offsets[id(variant.matrix)] for variant in variants]
        )
        task_sizes = np.concatenate([np.diff(variant.task_offsets) for variant in variants])
        person_index = np.concatenate([variant.person for variant in variants])

        self.person_count = replicate_count * len(first_variant.persons)
        self.task_person_index = (
            person_index * replicate_count + np.arange(replicate_count)[:, None]
        ).ravel()
        stacked = stack_unique_rows(list(sources.values()))
        design = replace(
            first_variant,
            matrix=stacked.matrix,
            group_effects=stacked.group_effects,
            unique_row_index=np.tile(unique_row_index, replicate_count),
            alt=np.tile(np.concatenate([variant.alt for variant in variants]), replicate_count),
            task_offsets=sizes_to_offsets(np.tile(task_sizes, replicate_count)),
            person=self.task_person_index,
            persons=pd.RangeIndex(self.person_count),
            weight=np.ones(len(self.task_person_index)),
        )
        self.person_covariates = first_variant.person_covariates.select_persons(
            np.arange(self.person_count) // replicate_count
        )

        fitted_likelihood = market.problem.likelihood
        keeps_utility_levels |= fitted_likelihood.keeps_utility_levels
        self._likelihood = Likelihood.from_design(
            design,
            is_panel=fitted_likelihood.is_panel,
            nesting=market.nesting,
            taste_count=fitted_likelihood.taste_count,
            keeps_utility_levels=keeps_utility_levels,
        )
        self.has_new_levels = self._likelihood.new_level_count > 0
        self._extra_term_count = len(design.terms) - len(fitted_likelihood.design.terms)
        price_term = market.problem.model.wtp_space
        self._price_index = None if price_term is None else design.terms.index(price_term)

    def _append_constant_coefficient(
        self, parameters: LikelihoodParameters
    ) -> LikelihoodParameters:
        """Append the coefficient of the user-specified constants, if the market has any.

        It is 1, or minus the price coefficient in WTP space, where constants are in money.
        """
        if not self._extra_term_count:
            return parameters
        constant_coef = np.ones((*parameters.coef.shape[:2], 1))
        if self._price_index is not None:
            constant_coef = -parameters.coef[..., self._price_index, None]
        return parameters._replace(coef=np.concatenate([parameters.coef, constant_coef], axis=-1))

    def build_aggregation_matrix(self, row_weights: csr_array) -> csr_array:
        """Convert weights (total, row) to a matrix that multiplies the packed probabilities.

        The product is the weighted totals, averaged over the replicates.
        """
        packed_indices = self._likelihood.packed_row_index
        row_count = row_weights.shape[1]
        values = np.full(len(packed_indices), 1 / self.replicate_count)
        row_indices = np.arange(len(packed_indices)) % row_count
        averaging_matrix = csr_array(
            (values, (row_indices, packed_indices)), shape=(row_count, self._likelihood.packed_size)
        )
        return csr_array(row_weights @ averaging_matrix)

    def compute_packed_probabilities(
        self, parameters: LikelihoodParameters, level_draw: int
    ) -> FloatArray:
        """Compute choice probabilities in the packed order of `build_aggregation_matrix`."""
        return self._likelihood.with_new_level_draw(level_draw).compute_packed_probabilities(
            self._append_constant_coefficient(parameters)
        )

    def iter_components(
        self, parameters: LikelihoodParameters, level_draw: int
    ) -> Iterator[tuple[FloatArray, FloatArray, FloatArray]]:
        """Yield each component's weight (person,), coef (person, term) and probability (row,).

        The model must have no nests or tastes, so that each mixture component is a plain logit.
        """
        coef = self._append_constant_coefficient(parameters).coef
        weights = np.exp(parameters.log_weight)
        likelihood = self._likelihood.with_new_level_draw(level_draw)
        for k in range(coef.shape[1]):
            packed_probabilities = likelihood.compute_packed_probabilities(
                parameters._replace(coef=coef[:, k, None], log_weight=np.zeros((1, 1)))
            )
            yield (
                np.broadcast_to(weights[:, k], (self.person_count, *weights.shape[2:])),
                np.broadcast_to(coef[:, k], (self.person_count, *coef.shape[2:])),
                packed_probabilities[self._likelihood.packed_row_index],
            )

    def compute_log_sums(self, parameters: LikelihoodParameters, level_draw: int) -> FloatArray:
        """Compute the expected maximum utility, with shape (component, replicate, task)."""
        likelihood = self._likelihood.with_new_level_draw(level_draw)
        log_sums = likelihood.compute_log_sums(self._append_constant_coefficient(parameters))
        return log_sums.reshape(len(log_sums), self.replicate_count, -1)


def compute_weighted_totals(
    parameter_draws: ParameterDraws,
    market: Market,
    variants: Sequence[DesignMatrix],
    row_weights: Sequence[csr_array],
    replicate_count: int,
) -> FloatArray:
    """Compute weighted sums of choice probabilities, with shape (draw, variant, total).

    `row_weights` has a matrix of shape (total, row) for each of `variants`.
    """
    elements_per_row = max(len(variants[0].terms), _MIN_ELEMENTS_PER_ROW)
    elements_per_variant = replicate_count * len(variants[0].unique_row_index) * elements_per_row
    batch_size = max(int(_MAX_BATCH_ELEMENTS // elements_per_variant), 1)

    def evaluate_batch(offset: int) -> FloatArray:
        simulator = MarketSimulator(market, variants[offset : offset + batch_size], replicate_count)
        aggregation_matrix = simulator.build_aggregation_matrix(
            block_diag(row_weights[offset : offset + batch_size], format="csr")
        )
        return parameter_draws.evaluate_over_new_levels(
            lambda parameters, level_draw: (
                aggregation_matrix @ simulator.compute_packed_probabilities(parameters, level_draw)
            ),
            simulator.person_covariates,
            simulator.person_count,
            simulator.has_new_levels,
        )

    values = np.hstack([evaluate_batch(offset) for offset in range(0, len(variants), batch_size)])
    return values.reshape(len(values), len(variants), -1)


def build_share_weights(market: Market) -> csr_array:
    """Build the weights, of shape (alternative, row), that sum probabilities to market shares."""
    design = market.design
    entries = (market.row_share_weights, (design.alt, np.arange(len(design.alt))))
    return csr_array(entries, shape=(len(design.alts), len(design.alt)))
