"""The diagnostics detect faulty fits, and valid fits are robust to labels, units and weights."""

import warnings

import numpy as np
import preliz as pz
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.posterior.label_switching import relabel_components
from tests.support.model_cases import CASES, NESTS, UTILITY, ModelCase, read_data, simulate_table


def fit_short_chains(model, data, **fit_options):
    fit_options = {"chains": 2, "draws": 300, "tune": 300} | fit_options
    with warnings.catch_warnings(action="ignore", category=cz.ConvergenceWarning):
        return model.fit(data, random_seed=0, progressbar=False, **fit_options)


def test_cross_check_detects_misspecified_prior():
    data = read_data(simulate_table(CASES["mnl"], 40, 10, seed=0), False)
    model = cz.MNL(UTILITY, priors={"coef": {"b": pz.Normal(1, 0.1)}})

    cross_check = fit_short_chains(model, data).cross_check()

    print(cross_check)
    assert not cross_check.passed
    assert cross_check.table["z"].abs().idxmax() == "coef[b]"
    assert "coef[b]" in cross_check.verdict


@pytest.mark.slow
def test_cross_check_against_imml_detects_misspecified_prior():
    data = read_data(simulate_table(CASES["tastes-picks"], 60, 100, seed=0), True)
    model = cz.MultiTaste(UTILITY, 2, priors={"coef": {"c": pz.Normal(2, 0.02)}})

    cross_check = fit_short_chains(model, data).cross_check()

    print(cross_check)
    assert not cross_check.table.loc[["direction[1]", "direction[2]"], "passed"].any()


def test_cross_check_detects_local_mode():
    """The model has two segments for three true ones, and `start` merges the wrong pair.

    NUTS may leave that mode, so the draws come from the Laplace approximation.
    """
    true_coef = np.array([[2.0, 0, 0], [-2.0, 0, 0], [0, 2.0, 0]])
    true_params = {"coef": true_coef, "share": np.array([0.4, 0.4, 0.2])}
    case = ModelCase("latent", cz.LatentClass, true_params)
    data = read_data(simulate_table(case, 100, 20, seed=0), False)
    model = cz.LatentClass(UTILITY, 2)
    start = {"coef": [[0, 0, 0], true_coef[2]], "share": [0.8, 0.2]}

    fit = fit_short_chains(model, data, start=start, method="laplace")

    print(fit.cross_check())
    assert fit.summary()["r_hat"].max() < 1.05  # R-hat does not detect the local mode
    assert not fit.cross_check().passed
    assert fit_short_chains(model, data).cross_check().passed


def test_cross_check_against_imml_detects_merged_tastes():
    """In this local mode, two tastes are merged and the third is unused.

    NUTS may leave that mode, so the test overwrites one chain of a valid fit.
    """
    study = cz.datasets.multi_taste_study(persons=40, attributes=6, random_seed=0)
    fit = fit_short_chains(cz.MultiTaste(study.utility, 3), study.data, draws=100, tune=150)
    assert fit.cross_check().passed

    coef = fit.idata["posterior"]["coef"].to_numpy()
    coef[0, :, 0] = coef[0, :, :2].mean(axis=1)
    table = fit.cross_check().table

    assert list(table.index[~table["passed"]]) == ["direction[1]"]


def test_cross_check_detects_dissimilarity_outside_prior_support():
    data = read_data(simulate_table(CASES["nested"], 100, 15, seed=0), False)
    model = cz.NestedLogit(UTILITY, NESTS, priors={"dissimilarity": pz.Uniform(0.8, 1)})

    cross_check = fit_short_chains(model, data).cross_check()

    assert not cross_check.table.loc["dissimilarity[odd]", "passed"]


def test_fit_is_invariant_to_labels_units_and_var_names():
    frame = simulate_table(CASES["mixed"], 60, 10, seed=0)
    model = cz.MixedLogit(UTILITY, priors={"coef": {"a": pz.Normal(0, 3)}})
    new_labels = {"p": 1, "q": 2, "r": 3, "s": 4, "t": "none"}
    transformed_frame = frame.assign(a=frame["a"] * 1e12, alt=frame["alt"].map(new_labels))
    transformed_model = cz.MixedLogit(UTILITY, priors={"coef": {"a": pz.Normal(0, 3e-12)}})

    expected = fit_short_chains(model, read_data(frame, False))
    actual = fit_short_chains(
        transformed_model, read_data(transformed_frame, False), var_names=["coef"]
    )

    assert actual.summary()["r_hat"].max() < 1.05
    # Each of the 600 elpd_i has a Monte Carlo error near sd(log p) / sqrt(draws), about 0.02.
    assert actual.loo().elpd == pytest.approx(expected.loo().elpd, abs=4 * np.sqrt(2 * 600) * 0.02)


def test_loo_with_survey_weights_matches_refits():
    frame = simulate_table(CASES["mnl"], 150, 1, seed=0)
    person_weights = np.random.default_rng(0).lognormal(-0.32, 0.8, 150)
    frame = frame.assign(weight=person_weights[frame["person"]])
    data = read_data(frame, False)
    model = cz.MNL(UTILITY)
    expected = 0.0
    for person, rows in frame.groupby("person"):
        estimate = model.estimate(read_data(frame[frame["person"] != person], False))
        expected += estimate.score(read_data(rows, False))["loglik"]
    optimism = model.estimate(data).loglik - expected

    actual = fit_short_chains(model, data, draws=2000).loo().elpd

    # The posterior and the maximum likelihood estimate differ at a higher order than the optimism.
    assert actual == pytest.approx(expected, abs=optimism / 5)


def test_fit_warns_of_low_effective_sample_size_with_remedy():
    data = read_data(simulate_table(CASES["mnl"], 40, 10, seed=0), False)

    with pytest.warns(cz.ConvergenceWarning, match="effective sample size.*draws=40"):
        fit = cz.MNL(UTILITY).fit(data, draws=20, random_seed=0, progressbar=False)

    assert not fit.diagnose().loc["ess", "passed"]
    assert "not converged" in repr(fit)


@pytest.mark.parametrize("seed", range(5))
def test_relabel_components_inverts_random_permutations(seed):
    rng = np.random.default_rng(seed)
    data = read_data(simulate_table(CASES["mnl"], 5, 5, seed), False)
    design = cz.MNL(UTILITY)._create_problem(data).design
    coef = 3 * np.eye(3) + 0.2 * rng.normal(size=(3, 50, 3, 3))
    share = rng.normal([0.6, 0.5, 0.4], 0.1, (3, 50, 3))
    person_values = rng.normal(size=(3, 50, 4, 3))
    expected = xr.Dataset(
        {
            "coef": (("chain", "draw", "taste", "term"), coef),
            "share": (("chain", "draw", "taste"), share),
            "person_values": (("chain", "draw", "person", "taste"), person_values),
        }
    )
    permutations = rng.permuted(np.tile(np.arange(3), (3, 50, 1)), axis=2)
    posterior = expected.isel(taste=xr.DataArray(permutations, dims=("chain", "draw", "taste")))
    idata = xr.DataTree.from_dict({"posterior": posterior})

    relabel_components(idata, "taste", design, cz.MultiTaste("a", 3).parameter_specs)

    assert idata["posterior"].to_dataset().broadcast_equals(expected)
