"""Draw from a model's priors, and compare the draws with a SciPy distribution."""

import pymc as pm
from scipy import stats

from tests.support.model_cases import CASES, read_data, simulate_table


def draw_from_prior(model, variable_names):
    """Return prior draws of each variable, on data whose columns are correlated and unscaled."""
    frame = simulate_table(CASES["mnl"], 6, 6, seed=0)
    frame = frame.assign(a=frame["a"] * 100 + 30 * frame["b"])
    pymc_model = model.build(read_data(frame, False))
    return pm.draw([pymc_model[name] for name in variable_names], draws=2000, random_seed=0)


def assert_distributed_as(draws, distribution):
    """Assert that a Kolmogorov-Smirnov test at the 0.1% level does not reject `distribution`."""
    assert stats.kstest(draws, distribution.cdf).pvalue > 1e-3
