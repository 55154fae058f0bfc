"""Exact tests that a proportion is equal in several samples, for many tables at a time.

SciPy's tests take one table per call, and a click log can produce millions of tables.
"""

from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import gammaln

from choicezoo.utils.ragged import offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_BATCH_ELEMENTS = 1_000_000

# The limit on the random tables per p-value lies in this range. Within it, the limit keeps the
# total number of random counts below _MAX_TOTAL_COUNTS.
_DRAW_LIMIT_RANGE = (999, 9999)
_MAX_TOTAL_COUNTS = 100_000_000
# Sampling stops early once the number of extreme tables reaches the limit divided by this.
_EARLY_STOP_DIVISOR = 50

# Tolerances that let equal probabilities or statistics compare as equal despite rounding.
_LOG_PMF_ABSOLUTE_TOLERANCE = 1e-9
_LOG_PMF_RELATIVE_TOLERANCE = 1e-14
_STATISTIC_RELATIVE_TOLERANCE = 1e-13


def iter_batches(sizes: IntArray) -> Iterator[slice]:
    """Yield consecutive slices of `sizes`, each with a total of about `_MAX_BATCH_ELEMENTS`."""
    batch_index = sizes_to_offsets(sizes)[:-1] // _MAX_BATCH_ELEMENTS
    batch_starts = np.flatnonzero(np.diff(batch_index, prepend=-1))
    return starmap(slice, pairwise([*batch_starts, len(sizes)]))


def compute_fisher_p_values(
    wins: IntArray, trials: IntArray, pooled_wins: IntArray, pooled_trials: IntArray
) -> FloatArray:
    """Return Fisher's two-sided p-value for each sample against the remainder of its pool.

    The pooled counts include the sample. Each p-value is the total hypergeometric probability of
    the 2 x 2 tables with the same margins that are no more probable than the observed one.
    """
    # Compute each distinct table once.
    tables = pd.DataFrame({"x": wins, "n": trials, "k": pooled_wins, "m": pooled_trials})
    distinct_index = tables.groupby(list(tables), sort=False).ngroup().to_numpy()
    first_rows = np.unique(distinct_index, return_index=True)[1]
    wins, trials, pooled_wins, pooled_trials = tables.to_numpy()[first_rows].T

    # Truncate the support where the probability underflows.
    pooled_share = pooled_wins / pooled_trials
    mean = trials * pooled_share
    half_width = 200 + 40 * np.sqrt(mean * (1 - pooled_share) * (1 - trials / pooled_trials))
    min_possible = np.maximum(0, trials + pooled_wins - pooled_trials)
    max_possible = np.minimum(trials, pooled_wins)
    min_wins = np.maximum(min_possible, mean - half_width).astype(np.int64)
    support_sizes = np.minimum(max_possible, mean + half_width).astype(np.int64) - min_wins + 1

    def compute_log_pmf(sample_wins: IntArray, index: IntArray | slice) -> FloatArray:
        """Return the log-probability of `sample_wins` in the tables `index`, up to a constant."""
        cells = (
            sample_wins,
            trials[index] - sample_wins,
            pooled_wins[index] - sample_wins,
            pooled_trials[index] - trials[index] - pooled_wins[index] + sample_wins,
        )
        return np.asarray(-sum(gammaln(cell + 1) for cell in cells))

    threshold = compute_log_pmf(wins, slice(None))
    threshold += _LOG_PMF_ABSOLUTE_TOLERANCE + _LOG_PMF_RELATIVE_TOLERANCE * abs(threshold)

    p_values = np.empty(len(wins))
    for batch in iter_batches(support_sizes):
        offsets = sizes_to_offsets(support_sizes[batch])
        batch_table = offsets_to_group_indices(offsets)
        table_index = batch_table + batch.start
        support = min_wins[table_index] + np.arange(len(table_index)) - offsets[batch_table]
        log_pmf = compute_log_pmf(support, table_index)
        pmf = np.exp(log_pmf - np.maximum.reduceat(log_pmf, offsets[:-1])[batch_table])
        tail_mass = np.bincount(batch_table, pmf * (log_pmf <= threshold[table_index]))
        p_values[batch] = tail_mass / np.bincount(batch_table, pmf)
    return p_values[distinct_index]


def compute_permutation_p_values(
    wins: IntArray, trials: IntArray, offsets: IntArray, rng: np.random.Generator
) -> FloatArray:
    """Return the Monte Carlo p-value of Pearson's statistic for each table, given its margins.

    Table i consists of the samples from offsets[i] up to offsets[i + 1]. Random tables are drawn
    until enough are at least as extreme (Besag and Clifford's sequential test). So the p-value is
    valid for any number of draws, and a large p-value needs few.
    """
    counts_per_draw = max(int((trials > 1).sum()), 1)
    max_draws = int(np.clip(_MAX_TOTAL_COUNTS // counts_per_draw, *_DRAW_LIMIT_RANGE))
    tables = starmap(slice, pairwise(offsets))
    return np.array(
        [_run_sequential_test(wins[table], trials[table], max_draws, rng) for table in tables]
    )


def _run_sequential_test(
    wins: IntArray, trials: IntArray, max_draws: int, rng: np.random.Generator
) -> float:
    """Return the p-value of one table, from at most `max_draws` random tables."""
    # Given the margins, Pearson's statistic increases with sum(wins**2 / trials). A sample with one
    # trial adds just its wins to that sum, so all such samples are pooled into the last one.
    has_many_trials = trials > 1
    total_wins = int(wins.sum())
    sample_sizes = np.append(trials[has_many_trials], np.count_nonzero(~has_many_trials))
    inverse_trials = 1 / trials[has_many_trials]

    # The test is symmetric in wins and losses, and the rarer outcome is faster to sample.
    if 2 * total_wins > sample_sizes.sum():
        wins = trials - wins
        total_wins = int(sample_sizes.sum()) - total_wins
    threshold = (wins**2 / trials).sum() * (1 - _STATISTIC_RELATIVE_TOLERANCE)

    method: Literal["count", "marginals"]
    if total_wins < 4 * len(sample_sizes) and sample_sizes.sum() < _MAX_BATCH_ELEMENTS:
        method = "count"
    else:
        method = "marginals"

    target_count = (max_draws + 1) // _EARLY_STOP_DIVISOR
    remaining_count = target_count
    draw_count = 0
    while draw_count < max_draws:
        batch_size = min(
            2 * target_count + draw_count,
            max_draws - draw_count,
            1 + _MAX_BATCH_ELEMENTS // len(sample_sizes),
        )
        random_wins = rng.multivariate_hypergeometric(sample_sizes, total_wins, batch_size, method)
        statistics = np.vecdot(random_wins[:, :-1] ** 2, inverse_trials) + random_wins[:, -1]
        extreme_draws = np.flatnonzero(statistics >= threshold)
        if len(extreme_draws) >= remaining_count:
            return float(target_count / (draw_count + extreme_draws[remaining_count - 1] + 1))
        draw_count += batch_size
        remaining_count -= len(extreme_draws)
    return (target_count - remaining_count + 1) / (max_draws + 1)
