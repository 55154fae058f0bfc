"""Prediction, simulation, `build`, saving and display of results with group effects."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy.special import expit, logit, softmax

import choicezoo as cz
from tests.support.group_cases import (
    NORMAL_NODES,
    NORMAL_WEIGHTS,
    STORE_EFFECTS,
    STORE_PARAMS,
    STORE_SD,
    STORE_UTILITY,
    compute_store_probability,
    get_store_fit,
    make_constant_fit,
    make_fit_from_draws,
    make_pick_table,
    make_store_table,
    read_pick_table,
    read_store_table,
)
from tests.support.numpy_likelihoods import compute_group_utility
from tests.support.specialized_cases import TRIP_COLUMNS, get_trip_tables

TABLE = make_store_table()
NEW_ITEM_TABLE = TABLE.replace({"alt": {"r": "s"}})


def test_predict_and_score_integrate_over_a_new_item():
    fit = get_store_fit()
    np.testing.assert_allclose(
        fit.predict()["probability"], compute_store_probability(TABLE).ravel()
    )

    node_probabilities = [
        compute_store_probability(NEW_ITEM_TABLE, STORE_EFFECTS | {"1|alt[s]": effect}).ravel()
        for effect in STORE_SD["1|alt"] * NORMAL_NODES
    ]
    expected = NORMAL_WEIGHTS @ node_probabilities
    data = read_store_table(NEW_ITEM_TABLE)
    np.testing.assert_allclose(fit.predict(data)["probability"], expected, rtol=3e-3)
    expected_loglik = np.log(expected) @ TABLE["choice"]
    assert fit.score(data)["loglik"] == pytest.approx(expected_loglik, rel=1e-3)


def test_new_persons_do_not_have_the_effects_of_the_fitted_persons():
    data = read_pick_table(make_pick_table(4, 500))
    params = {"coef": [-1.0], "group_sd": [1.5], "group_effect": [3.0, 3.0, 3.0, 3.0]}
    fit = make_constant_fit(cz.MNL("(1 | person)"), data, params)
    population_rate = NORMAL_WEIGHTS @ expit(-1 + 1.5 * NORMAL_NODES)
    np.testing.assert_allclose(fit.predict()["probability"], expit(2))
    np.testing.assert_allclose(
        fit.predict(persons="new")["probability"], population_rate, atol=5e-4
    )

    rates = [(fit.simulate(random_seed=seed).tasks.chosen == 0).mean() for seed in range(30)]
    assert abs(np.mean(rates) - population_rate) < 4 * np.std(rates) / np.sqrt(30)


def test_simulate_keeps_given_effects_and_draws_the_others():
    person_count = 400
    data = read_pick_table(make_pick_table(person_count, 101).drop(columns="choice"))
    labels = ["1|item[0]", "1|item[absent]"]
    effects = xr.DataArray([9.0, 1.0], {"group_level": labels})
    params = {"coef": [0.0], "group_sd": [0.8], "group_effect": effects}
    model = cz.MNL("(1 | item)")
    tasks = model.simulate(data, params, random_seed=0).tasks
    rates = np.bincount(tasks.alt, tasks.chosen == 0) / person_count
    assert rates[0] > 0.99
    assert logit(rates[1:]).std() == pytest.approx(0.8, abs=4 * 0.8 / np.sqrt(200))

    with pytest.raises(ValueError, match=r"Unknown group_level '1\|item\[absent\]'"):
        model.simulate(data, params | {"group_effect": dict.fromkeys(labels, 1.0)})


def test_build_on_new_data_draws_new_levels_from_the_population():
    model = get_store_fit().build(read_store_table(NEW_ITEM_TABLE))
    assert model.coords["new_group_level"] == ("1|alt[s]",)
    values = {
        "coef": STORE_PARAMS["coef"],
        "group_sd": np.array([*STORE_SD.values()]),
        "group_effect": np.array([*STORE_EFFECTS.values()]),
    }
    model = pm.do(model, values)
    terms = model.logp([model["new_group_effect"], model["choice"]], sum=False)
    compute_logp = model.compile_fn(terms, on_unused_input="ignore", mode="FAST_COMPILE")
    prior_logp, choice_logp = compute_logp({"new_group_effect": [0.7]})

    probability = compute_store_probability(NEW_ITEM_TABLE, STORE_EFFECTS | {"1|alt[s]": 0.7})
    np.testing.assert_allclose(choice_logp, np.log(probability.ravel()[TABLE["choice"] == 1]))
    np.testing.assert_allclose(prior_logp, -0.5 - np.log(0.7 * np.sqrt(2 * np.pi)))


def test_group_effects_table_survives_saving(tmp_path):
    rng = np.random.default_rng(0)
    draws = {
        "coef": rng.normal(size=(200, 2)),
        "group_sd": rng.uniform(size=(200, 3)),
        "group_effect": rng.normal(np.arange(9), size=(200, 9)),
    }
    fit = make_fit_from_draws(cz.MNL(STORE_UTILITY), read_store_table(TABLE), draws)
    table = fit.group_effects(ci_prob=0.5)
    assert list(table.loc["price|store"].index) == [0, 1, 2]
    effect_draws = draws["group_effect"][:, 1]
    expected = [effect_draws.mean(), effect_draws.std(), *np.quantile(effect_draws, [0.25, 0.75])]
    np.testing.assert_allclose(table.loc["1|alt", "q"], expected)
    assert list(fit.summary().index[2:]) == [f"group_sd[{label}]" for label in STORE_SD]

    fit.save(tmp_path / "fit.nc")
    loaded = cz.load(tmp_path / "fit.nc")
    assert loaded.group_effects(ci_prob=0.5).equals(table)
    new_data = read_store_table(NEW_ITEM_TABLE)
    assert loaded.predict(new_data).equals(fit.predict(new_data))


def test_unsupported_combinations_are_rejected_before_fitting():
    data = read_store_table(TABLE)
    with pytest.raises(ValueError, match=r"method='laplace'.*\(1 \| alt\)"):
        cz.MNL(STORE_UTILITY).fit(data, method="laplace")
    with pytest.raises(ValueError, match="ClusterLogit takes no group term"):
        cz.ClusterLogit(STORE_UTILITY)
    with pytest.raises(ValueError, match=r"wtp_space= needs price.*'price\|store'"):
        cz.MNL(STORE_UTILITY, wtp_space="price").check(data)
    with pytest.raises(ValueError, match="Only a model's utility= accepts a group term"):
        cz.MixedLogit("price", covariates="(1 | store)")
    with pytest.raises(ValueError, match="needs two or more levels, but 'store' is always 0"):
        cz.MNL(STORE_UTILITY).check(read_store_table(TABLE.assign(store=0)))

    weighted = read_store_table(TABLE.assign(w=0.5 + TABLE["store"]), weight="w")
    with pytest.raises(ValueError, match="survey weights in column 'w' apply to whole persons"):
        cz.MixedLogit(STORE_UTILITY).check(weighted)
    with pytest.raises(ValueError, match=r"their own effect in \(price \| person\)"):
        cz.MNL("price + (price | person)").check(weighted)


def test_item_qualities_are_item_intercepts():
    trips, venues = get_trip_tables(200, 20)
    data = cz.ChoiceData.from_trips(
        trips, **TRIP_COLUMNS, venues=venues, alternatives=5, random_seed=0
    )
    effects = np.linspace(-1, 1, len(venues))
    coef = [-1.0, 0.1, -0.5, 0.05]
    params = {"coef": coef, "quality_sd": 0.6, "quality": effects}
    quality_fit = make_constant_fit(cz.GeographicChoice(), data, params, 2)
    params = {"coef": coef, "group_sd": [0.6], "group_effect": effects}
    model = cz.GeographicChoice("(1 | venue)", quality=False)
    group_fit = make_constant_fit(model, data, params, 2)

    assert group_fit.score()["loglik"] == pytest.approx(quality_fit.score()["loglik"])
    assert group_fit.group_effects().equals(quality_fit.group_effects())
    assert cz.curves(group_fit).equals(cz.curves(quality_fit))
    with pytest.raises(ValueError, match="duplicates the model's item qualities"):
        cz.GeographicChoice("(1 | venue)").check(data)


def test_an_estimate_integrates_over_new_levels_and_simulates_on_other_data():
    model = cz.MNL(STORE_UTILITY)
    estimate = model.estimate(read_store_table(make_store_table(60, 10)))
    table = estimate.group_effects()
    assert ((table["lower"] <= table["mean"]) & (table["mean"] <= table["upper"])).all()

    new_data = read_store_table(NEW_ITEM_TABLE)
    # An estimate predicts with effects that are shifted slightly, to allow for their uncertainty.
    values = estimate._get_populations()[0].structural_parameters[-len(STORE_EFFECTS) :]
    effects = dict(zip(STORE_EFFECTS, values, strict=True))
    sd = estimate.params["group_sd"].sel(group_term="1|alt").item()
    fixed_utility = NEW_ITEM_TABLE[["price", "quality"]] @ estimate.params["coef"].to_numpy()
    utility = fixed_utility.to_numpy() + compute_group_utility(NEW_ITEM_TABLE, effects)
    node_utilities = utility.reshape(-1, 3) + np.outer(sd * NORMAL_NODES, [0, 0, 1])[:, None]
    expected = np.tensordot(NORMAL_WEIGHTS, softmax(node_utilities, axis=2), 1)
    predicted = estimate.predict(new_data)["probability"]
    np.testing.assert_allclose(predicted, expected.ravel(), rtol=3e-3)
    shares = estimate.scenario(new_data, draws=20).shares["share"]
    np.testing.assert_allclose(shares[["p", "q", "s"]], expected.mean(axis=0), rtol=3e-3)

    params = estimate.params.copy(deep=True)
    params["group_effect"].loc["1|alt[q]"] = 50
    assert set(model.simulate(new_data, params, random_seed=0).chosen_labels) == {"q"}
