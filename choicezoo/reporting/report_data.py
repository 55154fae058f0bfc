"""Compute the diagnostics and the ranking for a report.

Each result is computed at most once, and an error in one does not affect the others.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd

from choicezoo.analysis.compare import compare
from choicezoo.cross_validation.pointwise_loglik import HoldoutUnit
from choicezoo.parameters.random_coefficients import count_low_rank_correlations
from choicezoo.problem.parameter_table import flatten_parameters
from choicezoo.results.cross_check import CrossCheck
from choicezoo.results.fit import Fit
from choicezoo.results.reliability import FitReliability, assess_reliability
from choicezoo.utils.typing import FloatArray
from choicezoo.utils.warnings import ConvergenceWarning

_RANK_TOLERANCE = 1e-6  # relative to the largest singular value of the standardized draws


@dataclass(frozen=True)
class Failure:
    """A placeholder for a result that could not be computed. `reason` is the error message."""

    reason: str


def try_compute[T](compute: Callable[[], T]) -> T | Failure:
    """Return `compute()`, or a `Failure` if it raises.

    The fits may have taken hours, so an error in one part must not abort the report.
    """
    try:
        return compute()
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


@dataclass(eq=False)
class ReportEntry:
    """A named fit, with its checks as cached properties.

    Assign a precomputed result to `cross_check` or `ppc` to skip its computation.
    """

    name: str
    fit: Fit

    @cached_property
    def diagnostics(self) -> pd.DataFrame | Failure:
        return try_compute(self.fit.diagnose)

    @cached_property
    def reliability(self) -> FitReliability | Failure:
        return try_compute(lambda: assess_reliability(self.fit))

    @cached_property
    def cross_check(self) -> CrossCheck | Failure:
        return try_compute(self.fit.cross_check)

    @cached_property
    def ppc(self) -> pd.DataFrame | Failure:
        return try_compute(self.fit.ppc)

    @cached_property
    def parameter_count(self) -> int:
        """The number of free parameters of the population and the items."""
        params = self.fit._draws.params
        specs = self.fit._problem.parameter_specs
        # A variable that determines elements of another one adds no parameters to them.
        source_names = {spec.derived_from for spec in specs.values()}
        parameter_count = 0
        for name, draws in params.items():
            if specs[str(name)].is_item_level:
                parameter_count += draws[0, 0].size
            elif rank := specs[str(name)].rank:
                correlated_count = ((draws[0, 0] != 0).sum("term_2") > 1).sum().item()
                parameter_count += count_low_rank_correlations(correlated_count, rank)
            elif name not in source_names:
                flat_draws = flatten_parameters(params[[name]], specs)
                parameter_count += _count_free_parameters(flat_draws.to_numpy())
        return parameter_count


def _count_free_parameters(draws: FloatArray) -> int:
    """Return the rank of `draws` (chain, draw, parameter), which is K - 1 for K shares."""
    chain_count, draw_count, parameter_count = draws.shape
    if not 0 < parameter_count < chain_count * draw_count // 2:  # too few draws to show the rank
        return parameter_count

    draws = draws.reshape(-1, parameter_count)
    draws = draws[:, np.ptp(draws, axis=0) > 0]
    standardized = (draws - draws.mean(axis=0)) / draws.std(axis=0)
    return int(np.linalg.matrix_rank(standardized, rtol=_RANK_TOLERANCE))


@dataclass(frozen=True, eq=False)
class Ranking:
    """A comparison of fits by cross-validation."""

    by: HoldoutUnit  # the held-out unit
    table: pd.DataFrame | None  # from `compare`; None if fewer than two fits could be compared
    unscored: dict[str, Failure] = field(default_factory=dict)  # errors, by fit name


def rank_fits(entries: Sequence[ReportEntry], by: HoldoutUnit) -> Ranking:
    """Rank the fits whose LOO can be computed. A fit caches its LOO, so none is computed twice."""
    if len(entries) < 2:
        return Ranking(by, None)

    unscored = {}
    for entry in entries:
        if isinstance(entry.reliability, Failure):
            unscored[entry.name] = entry.reliability
        elif entry.reliability.is_usable:
            loo_result = try_compute(partial(entry.fit.loo, by))
            if isinstance(loo_result, Failure):
                unscored[entry.name] = loo_result

    fits = {entry.name: entry.fit for entry in entries if entry.name not in unscored}
    # The report's verdict states convergence problems, so the warnings would be redundant.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        table = try_compute(lambda: compare(fits, by)) if len(fits) > 1 else None
    if isinstance(table, Failure):
        return Ranking(by, None, unscored | dict.fromkeys(fits, table))
    return Ranking(by, table, unscored)
