"""`Null` and `ClusterLogit`, against closed forms, scikit-learn and NumPy."""

from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, silhouette_score

import choicezoo as cz

pytestmark = pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")

UTILITY = "sweet + spicy + columns('x*')"
X_COLUMNS = [f"x{index}" for index in range(9)]


def make_items(seed=0, cluster_sizes=(40, 30, 20)):
    """Return items in three true clusters, which differ in `sweet` and in `X_COLUMNS`."""
    rng = np.random.default_rng(seed)
    cluster = np.repeat([0, 1, 2], cluster_sizes)
    centers = np.tile([[0, 0, 0], [2, 2, 0], [0, 2, 2]], 3)
    x = rng.normal(0, 0.2, (len(cluster), 9)) + centers[cluster]
    index = np.arange(len(cluster))
    return pd.DataFrame(x, columns=X_COLUMNS).assign(
        sweet=(cluster == 1).astype(int),
        true_cluster=cluster,
        spicy=((index % 4 == 0) & (cluster != 2)).astype(int),
        item=index,
    )


def simulate_choices(items, person_count=30):
    """Return binary choices for 90% of the (person, item) pairs."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(np.ndindex(person_count, len(items)), columns=["customer", "item"])
    x0_coef = np.array([2.0, -0.5, 0.0])[items["true_cluster"]]
    item_probability = expit(x0_coef * items["x0"] + items["spicy"] - 0.5).to_numpy()
    is_picked = rng.random(len(table)) < item_probability[table["item"]]
    return table.assign(picked=is_picked.astype(int)).sample(frac=0.9, random_state=0)


def read_choices(items, table):
    return cz.ChoiceData.from_picks(
        table, person="customer", item="item", picked="picked", items=items
    )


ITEMS = make_items()
TABLE = simulate_choices(ITEMS)
DATA = read_choices(ITEMS, TABLE)


@pytest.fixture(scope="module")
def estimate():
    return cz.ClusterLogit(UTILITY).estimate(DATA)


def test_null_estimates_positive_response_rate():
    train_data, test_data = DATA.split(random_seed=0)
    rate = train_data.table["picked"].mean()
    expected_se = (len(train_data.table) * rate * (1 - rate)) ** -0.5
    expected_loglik = np.log(np.where(test_data.table["picked"], rate, 1 - rate)).sum()

    actual = cz.Null().estimate(train_data)

    assert_allclose(actual.summary().loc["coef[Intercept]"], [logit(rate), expected_se], rtol=1e-5)
    assert_allclose(actual.predict(test_data)["probability"], rate, rtol=1e-6)
    assert_allclose(actual.score(test_data)["loglik"], expected_loglik, rtol=1e-6)


def test_silhouettes_select_true_clusters(estimate):
    scaled_x = ITEMS[X_COLUMNS] / (2 * ITEMS[X_COLUMNS].std(ddof=0))
    features = np.hstack([ITEMS[["sweet", "spicy"]], scaled_x])

    scores = estimate.silhouettes()

    assert estimate.clusters().tolist() == list(ITEMS["true_cluster"] + 1)
    assert list(scores.index) == list(range(2, 11))
    assert scores.idxmax() == 3
    assert_allclose(scores[3], silhouette_score(features, ITEMS["true_cluster"]), rtol=1e-6)


def test_coefficients_match_logistic_regression_on_identified_terms(estimate):
    coefficients = estimate.coefficients()
    frame = estimate.predict()

    assert list(coefficients) == ["Intercept", "sweet", "spicy", *X_COLUMNS]
    assert estimate.method == "maximum likelihood"
    for cluster, rows in frame.groupby("true_cluster"):
        terms = X_COLUMNS if cluster == 2 else ["spicy", *X_COLUMNS]
        regression = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12)
        regression.fit(rows[terms], rows["picked"])
        probability = regression.predict_proba(rows[terms])[:, 1]
        x = np.column_stack([np.ones(len(rows)), rows[terms]])
        information = (x.T * probability * (1 - probability)) @ x
        expected_se = np.sqrt(np.diag(np.linalg.inv(information)))

        coef = coefficients.loc[cluster + 1].dropna()
        labels = [f"coef[cluster[{cluster + 1}]:{term}]" for term in coef.index]
        assert list(coef.index) == ["Intercept", *terms]
        assert_allclose(coef, [*regression.intercept_, *regression.coef_[0]], atol=1e-6)
        assert_allclose(rows["probability"], probability, atol=1e-7)
        assert_allclose(estimate.summary().loc[labels, "se"], expected_se, rtol=1e-5)

    likelihood = frame["probability"].where(frame["picked"] == 1, 1 - frame["probability"])
    assert_allclose([estimate.loglik, estimate.score()["loglik"]], np.log(likelihood).sum())


def test_estimate_with_one_cluster_matches_mnl():
    actual = cz.ClusterLogit(UTILITY, 1).estimate(DATA)

    assert_allclose(actual.summary(), cz.MNL(UTILITY).estimate(DATA).summary(), rtol=1e-4)


def test_predict_assigns_new_items_to_nearest_center(estimate):
    items = make_items(seed=5, cluster_sizes=(2, 0, 3))
    items = items.assign(spicy=1, item=items["item"] + 1000)
    table = items[["item"]].assign(customer="someone")
    data = cz.ChoiceData.from_picks(
        table, person="customer", item="item", items=items, observed=False
    )
    coef = estimate.coefficients().fillna(0).loc[items["true_cluster"] + 1]
    x = items.assign(Intercept=1)[coef.columns].to_numpy()

    actual = estimate.predict(data)["probability"]

    assert_allclose(actual, expit((coef.to_numpy() * x).sum(axis=1)))


def test_estimate_is_invariant_to_units_row_order_and_layout(estimate):
    items = ITEMS.assign(x1=ITEMS["x1"] * 1e5 + 1e6, spicy=ITEMS["spicy"] * 100)

    actual = cz.ClusterLogit(UTILITY).estimate(read_choices(None, TABLE.merge(items)[::-1]))

    assert_allclose(actual.silhouettes(), estimate.silhouettes(), rtol=1e-6)
    assert_allclose(actual.predict()["probability"][::-1], estimate.predict()["probability"])


def test_clusters_ignore_item_frequency_and_person_covariates(estimate):
    table = pd.concat([TABLE, *[TABLE[TABLE["item"] >= 85]] * 10])
    table["age"] = 20 + 30 * (table["customer"] % 2)

    actual = cz.ClusterLogit(UTILITY + " + age").estimate(read_choices(ITEMS, table))

    assert_allclose(actual.silhouettes(), estimate.silhouettes())
    assert actual.clusters().equals(estimate.clusters())
    assert actual.coefficients()["age"].notna().all()


def test_clusters_depend_only_on_cluster_seed():
    study = cz.datasets.multi_taste_study(
        persons=20, items=200, shown=100, attributes=10, random_seed=0
    )
    model = cz.ClusterLogit(study.utility, 5)
    initial_attributes = dict(vars(model))

    first_estimate = model.estimate(study.data, random_seed=1)
    second_estimate = model.estimate(study.data, random_seed=2)
    reseeded_estimate = cz.ClusterLogit(study.utility, 5, cluster_seed=1).estimate(study.data)

    assert first_estimate.coefficients().equals(second_estimate.coefficients())
    expected_terms = list(first_estimate.params["term"].to_numpy())
    assert list(model.build(study.data).coords["term"]) == expected_terms
    assert adjusted_rand_score(first_estimate.clusters(), reseeded_estimate.clusters()) < 1
    assert vars(model) == initial_attributes
    with pytest.raises(FrozenInstanceError):
        model.clusters = 3


def test_estimate_uses_firth_penalty_under_separation(estimate):
    # Item 1 is in the first cluster and is never picked. The other two are in the second cluster.
    items = ITEMS.assign(rare=ITEMS["item"].isin([1, 41, 42]).astype(int))
    table = TABLE.assign(picked=TABLE["picked"].mask(TABLE["item"] == 1, 0))

    actual = cz.ClusterLogit(UTILITY + " + rare", 3).estimate(read_choices(items, table))

    assert actual.method == "maximum likelihood (Firth's in cluster 1)"
    rows = actual.predict().query("true_cluster == 0")
    actual_coef = actual.coefficients().loc[1].dropna()
    x = rows.assign(Intercept=1)[actual_coef.index].to_numpy(float)
    y = rows["picked"].to_numpy()

    def compute_firth_loss(coef):
        probability = expit(x @ coef)
        information = (x.T * probability * (1 - probability)) @ x
        loglik = np.log(np.where(y, probability, 1 - probability)).sum()
        return -loglik - np.linalg.slogdet(information).logabsdet / 2

    expected_coef = minimize(compute_firth_loss, np.zeros(len(actual_coef)), jac="3-point").x
    assert_allclose(actual_coef, expected_coef, atol=1e-4)
    # For an item with its own term, the penalty adds 0.5 positive and 0.5 negative responses.
    item_rows = rows.query("item == 1")
    assert_allclose(item_rows["probability"], 0.5 / (len(item_rows) + 1), rtol=1e-5)
    assert_allclose(actual.coefficients().loc[3].drop("rare"), estimate.coefficients().loc[3])


@pytest.mark.parametrize("person_count", [1, 3])
def test_estimate_limits_terms_to_cluster_size(person_count):
    study = cz.datasets.multi_taste_study(persons=person_count, items=80, shown=80, random_seed=0)

    actual = cz.ClusterLogit(study.utility, 5).estimate(study.data)

    cluster_sizes = actual.clusters().value_counts().sort_index()
    assert (actual.coefficients().count(axis=1) <= cluster_sizes).all()
    assert actual.predict()["probability"].between(1e-3, 1 - 1e-3).all()


def test_estimate_recovers_coefficients_of_simulated_choices(estimate):
    template = read_choices(ITEMS, simulate_choices(ITEMS, person_count=300))
    data = estimate.model.simulate(template, estimate.params, random_seed=0)

    summary = estimate.model.estimate(data).summary()

    assert (abs(summary["estimate"] - estimate.summary()["estimate"]) < 4 * summary["se"]).all()


@pytest.mark.parametrize("model", [cz.Null(), cz.ClusterLogit("time + cost")])
def test_estimate_rejects_choice_sets(model):
    table = cz.datasets.commutes(random_seed=0)
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")

    with pytest.raises(ValueError, match=r"needs picks.*choice set.*fit MNL"):
        model.estimate(data)


@pytest.mark.parametrize(
    ("utility", "options", "message"),
    [
        ("sweet", {"clusters": 3}, "only 2 distinct sets"),
        ("customer", {}, "no term that differs between items"),
        ("alt", {"clusters": 30}, "30 clusters of 90 terms make 2,700"),
        (UTILITY, {"clusters": 2.5}, "clusters= must be an integer"),
        (UTILITY, {"cluster_seed": None}, "cluster_seed= must be an integer"),
    ],
)
def test_cluster_logit_rejects_invalid_options(utility, options, message):
    with pytest.raises(ValueError, match=message):
        cz.ClusterLogit(utility, **options).estimate(DATA)
