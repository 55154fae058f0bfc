"""Prior and posterior predictive checks: compare observed choices with replicated ones."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice

import numpy as np
import pandas as pd
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from choicezoo.design.choice_history import find_history_columns
from choicezoo.diagnostics.item_popularity import detect_item_popularity, format_item_term
from choicezoo.diagnostics.predictive_statistics import (
    ITEM_POPULARITY_CHECK,
    PredictiveCheck,
    PredictiveCheckFactory,
)
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.problem.conditional_sampler import ConditionalSampler
from choicezoo.problem.posterior_draws import get_thinned_indices
from choicezoo.problem.problem import Problem, ReplicatedStatistics
from choicezoo.utils.labels import format_values
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray, IntArray
from choicezoo.utils.validation import validate_integer

type ColumnNames = str | Sequence[str]
# Yields at most the given number of draws of the fitted persons, conditional on their choices.
type ConditionalDrawFunction = Callable[[int], Iterator[LikelihoodParameters]]

REPLICATE_COUNT_RANGE = 100, 10_000  # the minimum and the maximum number of replicates
_FAMILYWISE_ERROR_RATE = 0.01  # the probability that a true model has any row flagged
_INTERVAL_QUANTILES = 0.055, 0.945
_REFERENCE_DRAW_COUNT = 64  # draws averaged for a new person's reference probabilities
_CONTRAST_COUNT = 200  # replicates used to estimate a design-based variance
_EQUAL_WEIGHT_TOLERANCE = 1e-9
_RELATIVE_ROUNDING_TOLERANCE = 1e-12


def run_predictive_checks(
    problem: Problem,
    populations: list[MixingDistribution],
    iter_conditional: ConditionalDrawFunction | None,
    by: ColumnNames,
    along: ColumnNames | None,
    replicate_count: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return the table of predictive checks.

    If `iter_conditional` is None, each replicate draws new persons from one of `populations`.

    Replicates reuse the observed columns. If some columns depend on earlier choices, only sums over
    tasks are compared, each person is conditioned on their choices, and a column `note` says so.
    """
    validate_integer("draws", replicate_count, *REPLICATE_COUNT_RANGE)
    history_columns = find_history_columns(problem.data, problem.design, problem.encoder)
    # A history column is correlated with its person's coefficients, but not with a new person's.
    has_person_parameters = problem.likelihood.is_panel or problem.design.has_person_effects
    needs_conditioning = bool(history_columns) and has_person_parameters and not iter_conditional
    # The individual-level coefficients of a point estimate are shrinkage estimates, not draws.
    has_shrunken_persons = (
        iter_conditional is not None and len(populations) == 1 and populations[0].sd is not None
    )

    with threadpool_limits(1):  # the matrices are small, so BLAS threads only contend
        if needs_conditioning or has_shrunken_persons:
            iter_conditional = ConditionalSampler(problem.likelihood, populations, rng).iter_draws
        check_factory = PredictiveCheckFactory(problem.data, problem.design)
        checks, results = _replicate_statistics(
            check_factory, problem, populations, iter_conditional, by, along, replicate_count, rng
        )
        indices = islice(
            cycle(get_thinned_indices(len(populations), replicate_count)), replicate_count
        )
        results += problem.model.get_predictive_checks(
            problem, [populations[index] for index in indices], rng
        )

    skipped_names = [check.name for check in checks if history_columns and not check.is_additive]
    row_count = sum(len(result.labels) for result in results if result.name not in skipped_names)
    z_threshold = -ndtri(_FAMILYWISE_ERROR_RATE / 2 / row_count)  # Bonferroni, two-sided
    tables = {result.name: _build_check_table(result, z_threshold) for result in results}

    if history_columns:
        reason = f"earlier choices determine {format_values(history_columns)}"
        for name, table in tables.items():
            if name in skipped_names:
                table[["replicated", "lower", "upper", "z", "p_value"]] = np.nan
                table["flagged"] = False
                table["note"] = f"does not apply: {reason}"
            else:
                table["note"] = f"conditional on persons: {reason}" if needs_conditioning else ""
    if ITEM_POPULARITY_CHECK in tables and tables[ITEM_POPULARITY_CHECK]["flagged"].any():
        _explain_item_dispersion(tables, problem)
    return pd.concat(tables, names=["check", "statistic"])


def _explain_item_dispersion(tables: dict[str, pd.DataFrame], problem: Problem) -> None:
    """Add a note to the flagged popularity check, or unflag it if item effects are not indicated.

    The counts are also overdispersed if the model lacks tastes, which other checks report.
    """
    with threadpool_limits(1):
        needs_item_effects = bool(detect_item_popularity(problem))
    note = "not flagged: heterogeneity or nonlinear attribute effects can explain it"
    if needs_item_effects:
        note = f"no attribute explains it: add {format_item_term(problem)} to the utility"
    for table in tables.values():
        table["note"] = table.get("note", "")
    tables[ITEM_POPULARITY_CHECK] = tables[ITEM_POPULARITY_CHECK].assign(
        flagged=needs_item_effects, note=note
    )


def _replicate_statistics(
    statistics: PredictiveCheckFactory,
    problem: Problem,
    populations: list[MixingDistribution],
    iter_conditional: ConditionalDrawFunction | None,
    by: ColumnNames,
    along: ColumnNames | None,
    replicate_count: int,
    rng: np.random.Generator,
) -> tuple[list[PredictiveCheck], list[ReplicatedStatistics]]:
    """Return the checks that every model has, and their observed and replicated values."""
    likelihood = problem.likelihood
    design = problem.design
    assert design.chosen is not None

    def iter_probabilities(draw_count: int) -> Iterator[FloatArray]:
        if iter_conditional is None:
            selected = (
                populations[index]
                for index in cycle(get_thinned_indices(len(populations), draw_count))
            )
            person_draws = (
                likelihood.resample_person_effects(
                    population.sample_parameters(likelihood, rng), rng
                )
                for population in selected
            )
        else:
            person_draws = (
                draw for _ in range(draw_count) for draw in iter_conditional(draw_count)
            )
        return (
            likelihood.sample_component_probabilities(draw, rng)
            for draw in islice(person_draws, draw_count)
        )

    # Averaged conditional probabilities depend on the observed choices, and would appear
    # underconfident against them, whereas those of a single draw are calibrated. Unconditional
    # probabilities do not depend on the choices, so their average is used.
    reference_count = _REFERENCE_DRAW_COUNT if iter_conditional is None else 1
    reference_probability = (
        sum(iter_probabilities(reference_count), np.zeros(len(design.unique_row_index)))
        / reference_count
    )
    along_names = None if along is None else _normalize_names(along)
    checks = [
        check
        for check in statistics.iter_checks(
            _normalize_names(by), along_names, reference_probability
        )
        if len(check.labels)
    ]

    observed_counts = statistics.count_choices(design.chosen)
    observed = {
        check.name: [check.compute_statistics(observed_counts, reference_probability)]
        for check in checks
    }
    replicated: dict[str, list[FloatArray]] = {check.name: [] for check in checks}
    # These are realized discrepancies: their observed value depends on the draw.
    realized_checks = [
        check for check in checks if check.name == "calibration" and iter_conditional is not None
    ]
    observed |= {check.name: [] for check in realized_checks}
    has_unequal_weights = (
        design.has_survey_weights
        and np.ptp(design.weight[design.weight > 0]) > _EQUAL_WEIGHT_TOLERANCE
    )
    contrasts: dict[str, list[FloatArray]] = {check.name: [] for check in checks}

    for index, probability in enumerate(iter_probabilities(replicate_count)):
        if statistics.has_frequency_weights:
            counts = _draw_multinomial_counts(
                design.task_offsets, statistics.row_task, design.weight, probability, rng
            )
        else:
            counts = statistics.count_choices(design.sample_choices(probability, rng))
        check_probability = probability if iter_conditional else reference_probability
        for check in checks:
            replicated[check.name].append(check.compute_statistics(counts, check_probability))
        for check in realized_checks:
            observed[check.name].append(check.compute_statistics(observed_counts, probability))

        if has_unequal_weights and index < _CONTRAST_COUNT:
            is_swapped = (rng.random(len(design.persons)) < 0.5)[statistics.row_person]
            mixtures = (
                np.where(is_swapped, counts, observed_counts),
                np.where(is_swapped, observed_counts, counts),
            )
            for check in checks:
                first, second = (
                    check.compute_statistics(mixture, check_probability) for mixture in mixtures
                )
                contrasts[check.name].append(first - second)

    results = [
        ReplicatedStatistics(
            check.name,
            check.labels,
            np.array(observed[check.name]),
            np.array(replicated[check.name]),
            check.resolution,
        )
        for check in checks
    ]
    if has_unequal_weights:
        results = [_widen_replicates(result, contrasts[result.name]) for result in results]
    return checks, results


def _widen_replicates(
    result: ReplicatedStatistics, contrasts: list[FloatArray]
) -> ReplicatedStatistics:
    """Give the replicates at least the design-based variance of the observed statistics.

    A replicate's choices are independent of the survey weights, and the observed ones need not be.
    Each of `contrasts` is the difference between two complementary mixtures of observed and
    replicated persons, so its variance is the sum of the observed and the replicated variances.
    """
    difference = result.observed - result.replicated
    variance = difference.var(axis=0)
    observed_variance = np.mean(np.square(contrasts), axis=0) - variance
    ratio = np.divide(observed_variance, variance, np.ones_like(variance), where=variance > 0)
    expansion = (np.sqrt(ratio.clip(1)) - 1) * (difference - difference.mean(axis=0))
    return result._replace(replicated=result.replicated - expansion)


def _normalize_names(names: ColumnNames) -> list[str]:
    """Return one name or several as a list without duplicates."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _draw_multinomial_counts(
    task_offsets: IntArray,
    row_task: IntArray,
    task_weight: FloatArray,
    probability: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Return each row's count, with an independent choice for every repeat of a task."""
    # Negative indices right-align each task, because the last column absorbs any rounding error.
    column_indices = np.arange(len(row_task)) - task_offsets[row_task + 1]
    padded_probability = np.zeros((len(task_weight), -column_indices.min()))
    padded_probability[row_task, column_indices] = probability
    padded_probability /= padded_probability.sum(axis=1, keepdims=True)
    counts = rng.multinomial(task_weight.astype(np.int64), padded_probability)
    return counts[row_task, column_indices].astype(float)


def _build_check_table(result: ReplicatedStatistics, z_threshold: float) -> pd.DataFrame:
    """Summarize one check, with a row for each statistic.

    A row is flagged if its absolute z-score exceeds both `z_threshold` and the largest one of
    almost every replicate. The second condition guards against skewed statistics.
    """
    observed = result.observed
    replicated = result.replicated
    difference = observed - replicated
    difference[abs(difference) < _RELATIVE_ROUNDING_TOLERANCE * abs(replicated)] = 0

    sd = np.maximum(difference.std(axis=0), result.resolution) + TINY
    z_scores = difference.mean(axis=0) / sd
    replicate_max_z = (abs(difference - difference.mean(axis=0)) / sd).max(axis=1)
    empirical_threshold = np.quantile(replicate_max_z, 1 - _FAMILYWISE_ERROR_RATE)

    lower, upper = np.quantile(replicated, _INTERVAL_QUANTILES, axis=0)
    tail_probability = np.minimum((difference >= 0).mean(axis=0), (difference <= 0).mean(axis=0))
    columns = {
        "observed": observed.mean(axis=0),
        "replicated": replicated.mean(axis=0),
        "lower": lower,
        "upper": upper,
        "z": z_scores,
        "p_value": np.minimum(2 * tail_probability, 1),
        "flagged": abs(z_scores) > max(z_threshold, empirical_threshold),
    }
    return pd.DataFrame(columns, list(result.labels))
