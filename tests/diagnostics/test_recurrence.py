"""Which tastes recur across modes, on draws around specified coefficients."""

import numpy as np
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.diagnostics.convergence import get_failed_checks
from choicezoo.posterior.mode_mixture import PosteriorModes, mix_modes
from choicezoo.results.fit import SamplingMetadata
from choicezoo.results.multimodal_fit import create_fit
from choicezoo.sampling.sampler import SamplerConfig
from tests.support.shared_deviations import simulate_picks

TERM_COUNT = 9
# Each taste has a large coefficient on its own attribute, on top of a part that all share.
A, B, C, D = 2 * np.eye(TERM_COUNT)[2:6] + np.linspace(-2, 2, TERM_COUNT)
COLUMNS = ["taste_1_recurs", "taste_2_recurs", "taste_3_recurs"]


def make_multimodal_fit(mode_coefs, weights):
    """Return a fit with two chains in each mode."""
    rng = np.random.default_rng(0)
    picks = simulate_picks(5, 200, TERM_COUNT, 1, seed=0)
    model = cz.MultiTaste(" + ".join(picks.attributes), 3, heterogeneous=False)
    problem = model._create_problem(picks.to_data(), for_estimation=False)

    shape = (2 * len(weights), 200)
    dims = ("chain", "draw")
    coords = {"chain": range(shape[0]), "draw": range(shape[1])}
    mode_labels = np.repeat(range(len(weights)), 2 * shape[1]).reshape(shape)
    coef = rng.normal(np.array(mode_coefs)[mode_labels], 0.1)
    posterior = problem.to_dataset({"coef": coef[0, 0]}).expand_dims(coords)
    sample_stats = dict.fromkeys(("diverging", "maxdepth_reached"), (dims, np.zeros(shape, bool)))
    groups = {
        "posterior": posterior.copy(data={"coef": coef}),
        "sample_stats": xr.Dataset(sample_stats | {"energy": (dims, coef[..., 0, 0])}, coords),
        "log_prior": xr.Dataset({"coef": (dims, np.zeros(shape))}, coords),
    }
    modes = PosteriorModes(mode_labels, np.array(weights), "stacking")
    idata = mix_modes(xr.DataTree.from_dict(groups), modes, 2, rng)
    return create_fit(problem, idata, SamplingMetadata(SamplerConfig(), 0, ()))


def test_modes_report_replaced_taste():
    fit = make_multimodal_fit([[A, B, C], [A, B, D], [C, A, B]], [0.5, 0.3, 0.2])

    assert list(fit.modes) == ["chains", "weight", "r_hat", *COLUMNS]
    assert fit.modes[COLUMNS].to_numpy().tolist() == [[True] * 3, [True, True, False], [True] * 3]
    check = fit.diagnose().loc["recurrence"]
    assert not check["passed"]
    assert "Tastes 1 and 2 of mode 1 recur in modes 2 and 3" in check["finding"]
    assert "Taste 3 of mode 1 does not recur in mode 2:" in check["finding"]
    assert check["finding"] in " ".join(str(fit).split())
    assert "recurrence" not in get_failed_checks(fit.diagnose()).index


@pytest.mark.parametrize(
    ("other_coef", "other_weight", "expected"),
    [
        (np.array([B, C, A]) + 3 * np.eye(TERM_COUNT)[1], 0.4, "Tastes 1, 2 and 3 of mode 1 recur"),
        ([A, B, D], 0.001, "Only mode 1 has weight"),
    ],
)
def test_check_ignores_common_shift_and_negligible_mode(other_coef, other_weight, expected):
    fit = make_multimodal_fit([[A, B, C], other_coef], [1 - other_weight, other_weight])

    assert fit.diagnose().loc["recurrence", "passed"]
    assert expected in " ".join(str(fit).split())


def test_single_mode_has_columns_and_no_check():
    fit = make_multimodal_fit([[A, B, C]], [1.0])

    assert fit.modes[COLUMNS].to_numpy().all()
    assert "recurrence" not in fit.diagnose().index
