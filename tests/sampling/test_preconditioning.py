"""Preconditioning changes the sampler's coordinates, and must not change the posterior."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import nutpie
import pytest

from choicezoo.sampling import preconditioning, sampler
from choicezoo.sampling.compilation import IDENTITY_PRECONDITIONER
from tests.support.model_cases import CASES, simulate_table

pytestmark = pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")

CASE = CASES["mixed"]


@pytest.fixture
def data():
    return CASE.read_data(simulate_table(CASE, 30, 40, seed=0))


def fit_model(data, random_seed=0, **options):
    model = CASE.create_model()
    return model.fit(data, chains=2, random_seed=random_seed, progressbar=False, **options)


def test_fit_posterior_is_invariant_to_preconditioner(data, monkeypatch):
    fitted_matrices = []

    def fit_perturbed_preconditioner(compiled, refine_approximations, *arguments):
        """Perturb both the preconditioner and the persons' Laplace approximations."""

        def perturb_approximations(trace):
            return [0.6 * array for array in refine_approximations(trace)]

        compiled, preconditioner = preconditioning.fit_preconditioner(
            compiled, perturb_approximations, *arguments
        )
        fitted_matrices.append(preconditioner.matrix)
        size = len(preconditioner.indices)
        shear = np.eye(size) + 0.4 * np.tri(size, k=-1)
        return compiled, replace(preconditioner, matrix=preconditioner.matrix @ shear)

    default_summary = fit_model(data).summary()
    monkeypatch.setattr(sampler, "fit_preconditioner", fit_perturbed_preconditioner)
    perturbed_summary = fit_model(data).summary()
    monkeypatch.setattr(
        sampler, "fit_preconditioner", lambda compiled, *_: (compiled, IDENTITY_PRECONDITIONER)
    )
    expected = fit_model(data).summary()

    assert len(fitted_matrices) == 1
    assert not np.allclose(fitted_matrices[0], np.eye(len(fitted_matrices[0])))
    for actual in (default_summary, perturbed_summary):
        for statistic in ("mean", "sd"):
            mcse = np.hypot(actual[f"mcse_{statistic}"], expected[f"mcse_{statistic}"])
            assert (abs(actual[statistic] - expected[statistic]) < 4 * mcse).all()


def test_fit_in_concurrent_threads_matches_sequential_fits(data):
    original_sample = nutpie.sample
    seeds = (1, 2)

    def sample_coef(seed):
        return fit_model(data, random_seed=seed, draws=50).idata["posterior"]["coef"]

    with ThreadPoolExecutor(2) as pool:
        concurrent_draws = list(pool.map(sample_coef, seeds))

    assert nutpie.sample is original_sample
    for actual, seed in zip(concurrent_draws, seeds, strict=True):
        assert actual.equals(sample_coef(seed))


@pytest.mark.parametrize(
    "options",
    [
        {"nuts": {"adaptation": "low_rank"}},
        {"discard_tuned_samples": False, "idata_kwargs": {"include_transformed": True}},
        {"cores": 1, "initvals": {"coef_sd_standard": np.array([0.5, 0.5])}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_fit_accepts_pymc_keywords(data, options):
    fit = fit_model(data, draws=200, **options)

    assert fit.cross_check().passed
