"""`select` recovers the true attributes, and matches a reference implementation of the lasso."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.optimize import minimize
from scipy.special import expit
from threadpoolctl import threadpool_limits

import choicezoo as cz
from choicezoo.attributes import AttributesWarning, select

# Fail on an unexpected AttributesWarning, or a scikit-learn deprecation or convergence warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")

TRUE_COEF = {"g_0": 1.0, "g_1": -1.0, "g_2": 0.8, "minutes": -0.02}
CANDIDATES = "columns('g_*') + minutes"


def simulate_binary_choices(tag_count=40, item_count=240, person_count=50):
    """Return a catalog, and responses that depend only on the attributes in `TRUE_COEF`."""
    rng = np.random.default_rng(0)
    has_tag = rng.random((item_count, tag_count)) < 0.2
    catalog = pd.DataFrame(has_tag.astype(int)).add_prefix("g_")
    catalog = catalog.assign(minutes=rng.uniform(10, 90, item_count), item=range(item_count))
    table = pd.DataFrame(np.ndindex(person_count, item_count), columns=["who", "item"])
    probabilities = expit(catalog[list(TRUE_COEF)] @ pd.Series(TRUE_COEF)).to_numpy()
    is_positive = rng.random(len(table)) < probabilities[table["item"]]
    return catalog, table.assign(picked=is_positive.astype(int))


def read_binary_table(catalog, table):
    return cz.ChoiceData.from_picks(
        table, person="who", item="item", picked="picked", items=catalog
    )


CATALOG, TABLE = simulate_binary_choices()


@pytest.fixture(scope="module")
def selection():
    return select(read_binary_table(CATALOG, TABLE), CANDIDATES, random_seed=0)


def test_select_recovers_true_attributes(selection):
    assert set(selection.table.index[:4]) == set(TRUE_COEF)
    assert set(selection.utility.split(" + ")) == set(selection.table.query("selected").index)
    assert selection.table["selected"].equals(selection.table["coef"] != 0)
    assert not selection.table["selected"].all()
    assert len(selection.folds) == 120

    estimation_table = TABLE[~TABLE["item"].isin(selection.folds.index)]
    assert_frame_equal(selection.data.table, estimation_table.reset_index(drop=True))

    summary = cz.MNL(selection.utility).estimate(selection.data).summary()
    summary = summary.loc[[f"coef[{term}]" for term in TRUE_COEF]]
    assert (abs(summary["estimate"] - list(TRUE_COEF.values())) < 3.5 * summary["se"]).all()


def fit_reference_lasso(x, y, penalty):
    """Return the intercept and coefficients of an L1-penalized logit.

    Each coefficient is the difference of two nonnegative variables, so the objective is smooth.
    """
    split_matrix = np.column_stack([np.ones(len(x)), x, -x])
    penalties = np.full(split_matrix.shape[1], penalty)
    penalties[0] = 0  # the intercept is not penalized

    def compute_loss_and_gradient(theta):
        utility = split_matrix @ theta
        loss = np.mean(np.logaddexp(0, utility) - y * utility) + penalties @ theta
        gradient = (expit(utility) - y) @ split_matrix / len(y) + penalties
        return loss, gradient

    initial_theta = np.zeros_like(penalties)
    bounds = [(None, None)] + [(0, None)] * (2 * x.shape[1])
    options = {"ftol": 1e-15, "gtol": 1e-10}
    with threadpool_limits(1):
        theta = minimize(
            compute_loss_and_gradient, initial_theta, jac=True, bounds=bounds, options=options
        ).x
    return theta[0], np.subtract(*np.split(theta[1:], 2))


def test_select_matches_lasso_on_unaggregated_responses():
    catalog, table = simulate_binary_choices(tag_count=6, item_count=60, person_count=20)
    table = table.sample(frac=0.7, random_state=0).assign(age=lambda rows: 20 + rows["who"] % 3)

    actual = select(
        read_binary_table(catalog, table), CANDIDATES + " + age:g_0", folds=3, random_seed=0
    )

    rows = table.merge(catalog).merge(actual.folds.reset_index())
    features = rows.assign(**{"age:g_0": rows["age"] * rows["g_0"]})[actual.table.index]
    x = ((features - features.mean()) / features.std(ddof=0)).to_numpy()
    y = rows["picked"].to_numpy()
    _, expected_coef = fit_reference_lasso(x, y, actual.penalty)
    assert_allclose(actual.table["standardised"], expected_coef, atol=1e-4)
    assert_allclose(actual.table["coef"] * features.std(ddof=0), expected_coef, atol=1e-4)

    expected_losses = np.zeros(len(actual.path))
    for index, penalty in enumerate(actual.path.index):
        for fold in (1, 2, 3):
            is_test = rows["fold"].to_numpy() == fold
            intercept, coef = fit_reference_lasso(x[~is_test], y[~is_test], penalty)
            probabilities = expit(intercept + x[is_test] @ coef)
            likelihoods = np.where(y[is_test], probabilities, 1 - probabilities)
            expected_losses[index] -= np.log(likelihoods).sum() / len(y)
    assert_allclose(actual.path["loss"], expected_losses, atol=1e-5)
    assert actual.penalty == actual.path.index[expected_losses.argmin()]


def test_select_is_invariant_to_units_row_order_and_layout(selection):
    catalog = CATALOG.assign(minutes=CATALOG["minutes"] * 6e4 + 1e9, g_0=CATALOG["g_0"] / 1000)
    joined_table = TABLE.merge(catalog).sample(frac=1, random_state=1)

    actual = select(read_binary_table(None, joined_table), CANDIDATES, random_seed=0)

    assert actual.utility == selection.utility
    assert_allclose(actual.path.reset_index(), selection.path.reset_index(), rtol=1e-6)
    assert_allclose(actual.table["standardised"], selection.table["standardised"], atol=1e-6)
    assert_allclose(actual.table["coef"]["g_0"], 1000 * selection.table["coef"]["g_0"], rtol=1e-5)


def test_select_ignores_responses_to_estimation_items(selection):
    is_selection_item = TABLE["item"].isin(selection.folds.index)
    responses = TABLE["picked"].where(is_selection_item, 1 - TABLE["picked"])

    actual = select(
        read_binary_table(CATALOG, TABLE.assign(picked=responses)), CANDIDATES, random_seed=0
    )

    assert_frame_equal(actual.table, selection.table)


def test_select_limits_term_count():
    actual = select(
        read_binary_table(CATALOG, TABLE), CANDIDATES, most=4, holdout=0.75, random_seed=0
    )

    assert 0 < actual.table["selected"].sum() <= 4
    assert set(actual.utility.split(" + ")) <= set(TRUE_COEF)
    assert len(actual.data.tasks.alts) == 60


def test_select_returns_utility_identified_on_estimation_items(selection):
    is_selection_item = CATALOG["item"].isin(selection.folds.index)
    catalog = CATALOG.assign(
        **{"g_0 (old)": CATALOG["g_0"].where(is_selection_item, 0)},
        twin=1 - CATALOG["g_1"],
        late=~is_selection_item,
        kind=np.where(CATALOG["g_2"], "c", np.where(CATALOG["g_3"], "a", "b")),
    )
    utility = "`g_0 (old)` + g_1 + twin + late + kind + np.log(minutes)"

    with pytest.warns(AttributesWarning, match=r"chose 'g_0 \(old\)'.*cannot identify"):
        actual = select(read_binary_table(catalog, TABLE), utility, random_seed=0)

    assert actual.utility == "g_1 + kind + np.log(minutes)"
    assert actual.table["note"][["g_0 (old)", "twin", "late"]].tolist() == [
        "not identified on the remaining items",
        "the same as g_1 on the selection's items",
        "constant on the selection's items",
    ]
    assert len(cz.MNL(actual.utility).estimate(actual.data).summary()) == 5


def test_select_returns_intercept_if_response_rates_are_equal():
    is_positive = (TABLE["who"] + TABLE["item"]) % 5 == 0
    table = TABLE.assign(picked=is_positive.astype(int))

    with pytest.warns(AttributesWarning, match="No term was selected"):
        actual = select(read_binary_table(CATALOG, table), CANDIDATES, random_seed=0)

    assert actual.utility == "1"
    assert not actual.table["selected"].any()
    assert_allclose(cz.MNL(actual.utility).estimate(actual.data).predict()["probability"], 0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"utility": "0 + g_0"}, "Remove '0 \\+'"),
        ({"utility": "g_0 + item"}, "'item', the item itself"),
        ({"utility": "1"}, "No term of '1' varies"),
        ({"holdout": 1}, "between 0 and 1"),
        ({"holdout": 0.01}, "takes 2 of 240 items"),
        ({"folds": 1}, "folds= must"),
        (
            {"data": read_binary_table(CATALOG, TABLE.assign(picked=0))},
            "'picked' has positive responses in fewer than two",
        ),
        (
            {"data": cz.ChoiceData.from_picks(TABLE, person="who", item="item", observed=False)},
            "no choices",
        ),
        (
            {"data": cz.ChoiceData.from_long(TABLE, choice=None, alt="item", task="who")},
            "needs picks.*choice sets",
        ),
    ],
)
def test_select_rejects_invalid_input(options, message):
    with pytest.raises(ValueError, match=message):
        select(**{"data": read_binary_table(CATALOG, TABLE), "utility": CANDIDATES} | options)
