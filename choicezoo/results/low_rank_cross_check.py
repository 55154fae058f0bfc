"""Compare a posterior with the variational EM estimate of a low-rank mixed logit."""

import numpy as np
import pandas as pd
import xarray as xr

from choicezoo.problem.parameter_table import flatten_parameters
from choicezoo.results.cross_check import CrossCheck, compare_predictions, get_derived_rows
from choicezoo.results.estimate import Estimate
from choicezoo.results.result import Result
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

_MIN_AGREEMENT = 0.9
# The estimate is approximate and has no standard errors, and the posterior is shrunk. A difference
# within this many posterior standard deviations is therefore not counted.
_IGNORED_DIFFERENCE_SD = 3.0


def cross_check_low_rank(posterior: xr.Dataset, fit: Result, estimate: Estimate) -> CrossCheck:
    """Compare each parameter in `summary`, the correlations as a whole, and the predictions."""
    problem = fit._problem
    specs = problem.parameter_specs
    draws = flatten_parameters(posterior, specs).drop_sel(parameter=get_derived_rows(problem))
    values = flatten_parameters(estimate.params, specs, posterior).sel(parameter=draws["parameter"])
    sample_dims = ("chain", "draw")
    agreements = _compute_agreement(
        *(
            array.to_numpy()[:, None]
            for array in (values, draws.mean(sample_dims), draws.var(sample_dims))
        )
    )
    rows = {
        label: (agreement, _MIN_AGREEMENT)
        for label, agreement in zip(draws["parameter"].to_numpy(), agreements, strict=True)
    }

    # The correlation of a coefficient that barely varies is arbitrary, so compare covariances.
    upper_triangle = np.triu_indices(len(problem.design.terms), 1)

    def compute_covariances(result: Result) -> FloatArray:
        covariances = []
        for population in result._get_populations():
            sd = population.compute_utility_moments()[1][0] * problem.design.term_scale
            factor = sd[:, None] * population.correlation_cholesky
            covariances.append((factor @ factor.T)[upper_triangle])
        return np.array(covariances)

    covariances = compute_covariances(fit)
    agreement = _compute_agreement(
        compute_covariances(estimate)[0], covariances.mean(axis=0), covariances.var(axis=0)
    )
    rows["covariances"] = float(agreement), _MIN_AGREEMENT
    rows["predictions"] = compare_predictions(fit, estimate)

    table = pd.DataFrame(rows.values(), list(rows), ["agreement", "limit"])
    return CrossCheck(table.assign(passed=table["agreement"] >= table["limit"]), estimate)


def _compute_agreement(estimate: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
    """Return 1 minus the relative squared distance beyond the posterior's uncertainty.

    The vectors are along the last axis. Without uncertainty, the result is 1 if they are equal, 0.9
    if one is 1.6 times the other, and 0 if they are orthogonal.
    """
    distance = np.linalg.norm(estimate - mean, axis=-1)
    excess = (distance - _IGNORED_DIFFERENCE_SD * np.sqrt(variance.sum(axis=-1))).clip(0)
    return np.asarray(1 - excess**2 / ((estimate**2 + mean**2).sum(axis=-1) + TINY))
