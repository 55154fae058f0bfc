"""Recommendations, compared with `predict` on all person-item pairs and with enumeration."""

from functools import cache
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import choicezoo as cz
from tests.support.component_results import (
    get_latent_class_estimate,
    get_multi_taste_estimate,
    get_multi_taste_fit,
    get_study,
    uses_cached_posterior,
)
from tests.support.short_fits import call_without_convergence_warnings

ROLES = {"person": "user", "item": "film"}
RNG = np.random.default_rng(0)
FILMS = pd.DataFrame(
    {
        "film": [f"f{index}" for index in range(20)],
        "length": RNG.normal(size=20),
        "genre": np.resize(["drama", "comedy", "horror"], 20),
    }
)
USERS = pd.DataFrame({"user": [f"u{index}" for index in range(30)], "age": RNG.normal(size=30)})
ALL_PAIRS = USERS.merge(FILMS, how="cross").assign(
    price=RNG.random(600), user_coef=RNG.normal(size=30).repeat(20)
)
ALL_PAIRS["liked"] = RNG.random(600) < expit(ALL_PAIRS.eval("(age + user_coef) * length - price"))
OBSERVED_PAIRS = ALL_PAIRS[RNG.random(600) < 0.6].drop(columns="user_coef")


@cache
def get_observed_data():
    table = OBSERVED_PAIRS.drop(columns=["length", "genre"])
    return cz.ChoiceData.from_picks(table, **ROLES, picked="liked", items=FILMS)


@cache
def get_positive_only_data():
    table = ALL_PAIRS.loc[ALL_PAIRS["liked"], ["user", "film", "age"]]
    return cz.ChoiceData.from_picks(table, **ROLES, items=FILMS)


def estimate_on_observed_data(model):
    return call_without_convergence_warnings(model.estimate, get_observed_data(), random_seed=0)


def get_pairs(table):
    return set(zip(table["user"], table["film"], strict=True))


def get_candidate_pairs(data, **options):
    return get_pairs(cz.recommend(cz.MNL("length").estimate(data), top=20, **options))


def assert_matches_predict(result, recommendations, persons, items, history, top=10):
    """Assert that `recommendations` has the `top` most probable pairs that are not in `history`."""
    person_column = persons.columns[0]
    item_column = items.columns[0]
    key_columns = [person_column, item_column]
    pairs = persons.merge(items, how="cross")
    data = cz.ChoiceData.from_picks(pairs, person=person_column, item=item_column, observed=False)
    expected = result.predict(data).set_index(key_columns)["probability"]
    history_pairs = list(zip(history[person_column], history[item_column], strict=True))
    expected = expected[~expected.index.isin(history_pairs)]

    actual = recommendations.set_index(key_columns)["probability"]
    assert actual.index.is_unique
    np.testing.assert_allclose(actual, expected[actual.index], rtol=1e-9)
    assert list(recommendations[person_column].unique()) == list(persons[person_column])
    for person, rows in recommendations.groupby(person_column, sort=False):
        np.testing.assert_allclose(rows["probability"], expected[person].nlargest(top), rtol=1e-9)
        assert list(rows["rank"]) == list(range(1, len(rows) + 1))


def check_study_recommendations(result):
    """Check and return the recommendations for unsorted persons, of whom 999 is not in the data."""
    data = get_study().data
    persons = pd.DataFrame({"person": [7, 999, 3, 21]})
    recommendations = cz.recommend(result, persons=persons["person"])
    items = data.catalogue.reset_index()
    assert_matches_predict(result, recommendations, persons, items, data.table)
    return recommendations


@pytest.mark.parametrize(
    "model",
    [
        cz.MNL("length + genre"),
        cz.MNL("columns('len*') + age:length + scale(age)"),
        cz.MNL("film"),
        cz.Null(),
        cz.ClusterLogit("length", clusters=2),
        cz.MNL("C(user) + length"),
        cz.MixedLogit("length + age:length", random=["length"]),
        cz.LatentClass("length + age", segments=2),
        cz.MultiTaste("length + age:length", tastes=2),
    ],
    ids=lambda model: f"{type(model).__name__}({model.utility})",
)
def test_recommend_matches_predict(model):
    estimate = estimate_on_observed_data(model)

    recommendations = cz.recommend(estimate, 3, persons=USERS["user"][::-1])

    assert_matches_predict(estimate, recommendations, USERS[::-1], FILMS, OBSERVED_PAIRS, top=3)
    taste_columns = ["taste", "taste_probability"] if hasattr(model, "tastes") else []
    assert list(recommendations) == ["user", "rank", "film", "probability", *taste_columns]


@pytest.mark.parametrize("get_estimate", [get_multi_taste_estimate, get_latent_class_estimate])
def test_recommend_treats_unknown_id_as_new_person(get_estimate):
    assert len(check_study_recommendations(get_estimate())) == 40


@uses_cached_posterior
def test_recommend_from_fit_matches_predict_and_enumeration():
    fit = get_multi_taste_fit()
    recommendations = check_study_recommendations(fit)
    actual = recommendations[recommendations["person"] != 999]

    subset_membership = fit._problem.likelihood.subset_membership
    items = get_study().data.catalogue
    taste_weights = np.zeros((30, 3))
    for draw in fit._iter_conditional_parameters():
        for row, (person, item) in enumerate(zip(actual["person"], actual["item"], strict=True)):
            utility = draw.coef[person - 1] @ np.append(1, items.loc[item].to_numpy())
            best_tastes = np.where(subset_membership > 0, utility, -np.inf).argmax(axis=1)
            joint_probability = np.exp(draw.log_weight[person - 1]) * expit(utility[best_tastes])
            np.add.at(taste_weights[row], best_tastes, joint_probability)

    assert list(actual["taste"]) == list(taste_weights.argmax(axis=1) + 1)
    expected = taste_weights.max(axis=1) / taste_weights.sum(axis=1)
    np.testing.assert_allclose(actual["taste_probability"], expected)


def test_recommend_reports_taste_with_highest_utility():
    estimate = get_multi_taste_estimate()

    actual = cz.recommend(estimate)

    attributes = get_study().data.catalogue.loc[actual["item"]].to_numpy(float)
    design = np.insert(attributes, 0, 1, axis=1)
    person_parameters = estimate.persons().loc[actual["person"]].to_numpy()
    has_taste = person_parameters[:, :3] > 0
    coef = person_parameters[:, 3:].reshape(-1, 3, 7)
    utility = np.where(has_taste, np.matvec(coef, design), -np.inf)
    assert list(actual["taste"]) == list(utility.argmax(axis=1) + 1)
    np.testing.assert_allclose(actual["taste_probability"], 1)
    np.testing.assert_allclose(actual["probability"], expit(utility.max(axis=1)), atol=1e-8)


@uses_cached_posterior
def test_recommend_is_invariant_to_chunk_sizes(monkeypatch):
    fit = get_multi_taste_fit()
    options = {"persons": [5, 1, 9, 2, 8, 4, 3], "top": 4}
    expected = cz.recommend(fit, **options)

    module = import_module("choicezoo.analysis.recommend")
    monkeypatch.setattr(module, "_MAX_CHUNK_ELEMENTS", 90 * 5)
    monkeypatch.setattr(module, "_MAX_BATCH_ELEMENTS", 90_000)
    monkeypatch.setattr(module, "_MAX_BLOCK_ELEMENTS", 90 * 16 * 2)
    pd.testing.assert_frame_equal(cz.recommend(fit, **options), expected)

    monkeypatch.setattr(module, "_MAX_BLOCK_ELEMENTS", 150)
    pd.testing.assert_frame_equal(cz.recommend(fit, **options), expected)


def test_recommend_excludes_history():
    observed_data = get_observed_data()
    positive_data = get_positive_only_data()
    all_pairs = get_pairs(ALL_PAIRS)
    positive_pairs = get_pairs(ALL_PAIRS[ALL_PAIRS["liked"]])
    observed_positive_pairs = get_pairs(OBSERVED_PAIRS[OBSERVED_PAIRS["liked"]])

    assert get_candidate_pairs(observed_data) == all_pairs - get_pairs(OBSERVED_PAIRS)
    with_negatives = get_candidate_pairs(observed_data, include_passes=True)
    assert with_negatives == all_pairs - observed_positive_pairs
    assert get_candidate_pairs(positive_data) == all_pairs - positive_pairs
    with pytest.warns(UserWarning, match="No unseen item is left.*include_passes=True"):
        assert get_candidate_pairs(positive_data, include_passes=False) == set()

    for data in (observed_data, positive_data):
        train, test = data.split(random_seed=0)
        actual = get_candidate_pairs(train, history=test)
        assert actual == get_candidate_pairs(train, history=data)
        assert actual == get_candidate_pairs(data)

    train, _ = positive_data.split(random_seed=0)
    assert get_candidate_pairs(train) == get_candidate_pairs(train, include_passes=True)


def test_recommend_returns_empty_table_without_candidates():
    observed_items = get_study().data.table.query("person == 1")["item"]

    with pytest.warns(UserWarning, match="No unseen item is left for person 1"):
        actual = cz.recommend(get_multi_taste_estimate(), persons=1, items=observed_items)

    assert actual.empty
    assert "taste" in actual


def test_recommend_accepts_new_items(tmp_path):
    estimate = estimate_on_observed_data(cz.LatentClass("length + genre", 2))
    new_items = pd.DataFrame({"film": ["new", "newer"], "length": [2.0, -2.0], "genre": "drama"})
    items = pd.concat([new_items, FILMS[:6]])

    from_table = cz.recommend(estimate, persons=USERS["user"], items=items)
    assert_matches_predict(estimate, from_table, USERS, items, OBSERVED_PAIRS)

    items_path = tmp_path / "films.csv"
    items.to_csv(items_path, index=False)
    from_file = cz.recommend(estimate, persons=USERS["user"], items=str(items_path))
    pd.testing.assert_frame_equal(from_file, from_table)

    assert set(cz.recommend(estimate, persons="new", items=["f1", "f2"])["film"]) == {"f1", "f2"}
    with pytest.raises(ValueError, match="'length', which is unknown for the item 'new'"):
        cz.recommend(estimate, items=["f1", "new"])


def test_recommend_matches_integer_and_string_ids():
    estimate = get_multi_taste_estimate()

    by_integer = cz.recommend(estimate, persons=[3, "guest"]).drop(columns="person")
    by_string = cz.recommend(estimate, persons=["3", "guest"]).drop(columns="person")

    pd.testing.assert_frame_equal(by_integer, by_string)


def test_recommend_reads_attributes_from_choice_table():
    data = cz.ChoiceData.from_picks(OBSERVED_PAIRS, **ROLES, picked="liked")
    estimate = cz.MNL("genre + age:length").estimate(data)

    recommendations = cz.recommend(estimate, persons=USERS["user"])

    assert_matches_predict(estimate, recommendations, USERS, FILMS, OBSERVED_PAIRS)


def test_recommend_requires_covariates_of_new_persons():
    estimate = estimate_on_observed_data(cz.LatentClass("age:length", 2))
    persons = pd.DataFrame({"user": ["a", "u3", "b", "c"], "age": [1.0, -2.0, -1.0, 1.0]})

    recommendations = cz.recommend(estimate, persons=persons)

    assert_matches_predict(estimate, recommendations, persons, FILMS, OBSERVED_PAIRS)
    with pytest.raises(ValueError, match=r"'age', which is unknown for the person 'a'.*persons="):
        cz.recommend(estimate, persons=["u3", "a"])


def test_recommend_requires_values_of_task_level_column():
    estimate = cz.MNL("length + price").estimate(get_observed_data())
    with pytest.raises(ValueError, match="'price', which varies between responses"):
        cz.recommend(estimate)

    items = FILMS.assign(price=np.linspace(0, 1, 20))
    recommendations = cz.recommend(estimate, persons=USERS["user"], items=items[["film", "price"]])

    assert_matches_predict(estimate, recommendations, USERS, items, OBSERVED_PAIRS)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"top": 0}, ValueError, "top= must be an integer"),
        ({"persons": []}, ValueError, "persons= is empty"),
        ({"persons": [1, "1"]}, ValueError, "persons= repeats"),
        ({"items": FILMS}, ValueError, "items= needs the column 'item'"),
        ({"history": OBSERVED_PAIRS}, TypeError, "history= must be a ChoiceData"),
        ({"include_passes": "no"}, ValueError, "include_passes= must be"),
    ],
)
def test_recommend_rejects_invalid_arguments(options, error_type, message):
    with pytest.raises(error_type, match=message):
        cz.recommend(get_multi_taste_estimate(), **options)


def test_recommend_rejects_choice_sets_and_reserved_column_names():
    table = cz.datasets.commutes(persons=10, random_seed=0)
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    with pytest.raises(ValueError, match="fitted to picks"):
        cz.recommend(cz.MNL("time").estimate(data))

    table = OBSERVED_PAIRS.rename(columns={"film": "rank"})
    data = cz.ChoiceData.from_picks(table, person="user", item="rank", picked="liked")
    with pytest.raises(ValueError, match="reserves the column name 'rank'"):
        cz.recommend(cz.MNL("length").estimate(data))
