"""Detection of columns that are functions of earlier choices."""

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.design.choice_history import find_history_columns
from choicezoo.design.encoders.formula import FormulaEncoder
from tests.support.panels import HISTORY_COLUMNS, read_panel, simulate_panel

ALL_COLUMNS = " + ".join(["price", *HISTORY_COLUMNS])


def detect_columns(utility, data):
    encoder, design = FormulaEncoder.fit_transform_all_columns(utility, data)
    return set(find_history_columns(data, design, encoder))


@pytest.mark.parametrize("alt", ["brand", "slot"])
@pytest.mark.parametrize("offered_count", [4, 3])
@pytest.mark.parametrize("coef", [{}, {"last": 3}])
def test_find_history_columns_detects_each_kind(alt, offered_count, coef):
    table = simulate_panel(coef=coef, brand_sd=1, offered_count=offered_count)

    assert detect_columns(ALL_COLUMNS, read_panel(table, alt)) == set(HISTORY_COLUMNS)


@pytest.mark.parametrize("order", ["id", "table", "date"])
def test_find_history_columns_tries_each_task_order(order):
    table = simulate_panel(coef={"last": 1})
    if order == "date":
        table["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(table["task"], "D")
    if order != "id":
        table["task"] = np.random.default_rng(0).permutation(12)[table["task"]]
    if order != "table":
        table = table.sample(frac=1, random_state=0)

    assert detect_columns(ALL_COLUMNS, read_panel(table)) == set(HISTORY_COLUMNS)


def test_find_history_columns_tolerates_removed_tasks():
    train, _ = read_panel(simulate_panel(100, 20, {"last": 1})).split(random_seed=0)

    assert detect_columns(ALL_COLUMNS, train) == set(HISTORY_COLUMNS)


def test_find_history_columns_reads_task_columns_factors_and_dummies():
    table = simulate_panel(coef={"last": 1})
    previous_choices = table.query("chosen == 1").assign(task=lambda rows: rows["task"] + 1)
    table = table.merge(
        previous_choices[["person", "task"]].assign(previous=previous_choices["brand"])
    )
    table["was_b"] = table["previous"] == "B"

    assert "was_b" in detect_columns("price + alt:was_b", read_panel(table))
    assert "alt[B]:previous[B]" in detect_columns("0 + price + alt:previous", read_panel(table))

    dummies = pd.get_dummies(table, columns=["brand"], dtype=int)
    assert detect_columns("price + loyalty", read_panel(dummies, "slot")) == {"loyalty"}


def test_find_history_columns_detects_a_lagged_purchase_with_an_outside_option():
    table = simulate_panel().query("brand != 'D'")
    purchases = table.groupby(["person", "task"])["chosen"].sum()
    lagged_purchases = purchases.groupby("person").shift(fill_value=0)
    table = table.join(lagged_purchases.rename("bought"), on=["person", "task"])

    assert detect_columns("price + bought", read_panel(table, outside="none")) == {"bought"}


def test_find_history_columns_detects_reference_prices():
    table = simulate_panel(coef={"last": 1})
    keys = ["person", "task"]
    chosen_prices = table.query("chosen == 1").set_index(keys)["price"]
    lagged_prices = chosen_prices.groupby("person").shift(fill_value=8)
    smoothed_prices = lagged_prices.groupby("person").transform(
        lambda prices: prices.ewm(alpha=0.3, adjust=False).mean()
    )
    table = table.join(lagged_prices.rename("paid"), on=keys)
    table = table.join(smoothed_prices.rename("smoothed"), on=keys)
    table["loss"] = (table["price"] - table["paid"]).clip(lower=0).round(2)
    table["gap"] = table["price"] - table["smoothed"]
    table["last_price"] = table.groupby(["person", "brand"])["price"].shift(fill_value=8)

    actual = detect_columns("price + last_price + loss + gap + price:paid", read_panel(table))

    assert actual == {"loss", "gap", "paid"}


def simulate_binary_choices(seed=0):
    rng = np.random.default_rng(seed)
    item = rng.integers(12, size=3000)
    table = pd.DataFrame({"person": np.arange(3000) // 60, "item": item, "genre": item % 3})
    table["price"] = rng.normal(size=50)[table["person"]] + rng.normal(size=3000)
    is_positive = rng.logistic(size=3000) > 1 + 3 * table["price"]
    return table.assign(picked=is_positive.astype(int))


@pytest.mark.parametrize("keys", [["person"], ["person", "item"], ["person", "genre"]])
def test_find_history_columns_detects_histories_of_binary_choices(keys):
    table = simulate_binary_choices()
    responses = table.groupby(keys)["picked"]
    table["last"] = responses.shift(fill_value=0)
    table["second_last"] = responses.shift(2, fill_value=0)
    table["count"] = responses.cumsum() - table["picked"]
    data = cz.ChoiceData.from_picks(table, person="person", item="item", picked="picked")

    actual = detect_columns("price + last + second_last + count", data)

    assert actual == {"last", "second_last", "count"}


@pytest.mark.parametrize("sort_column", ["person", "picked", "price"])
def test_find_history_columns_ignores_sorted_binary_choices(sort_column):
    table = simulate_binary_choices().sort_values(sort_column, ascending=False, kind="stable")
    table["cheap"] = table["price"] < -1
    data = cz.ChoiceData.from_picks(table, person="person", item="item", picked="picked")

    assert not detect_columns("price + cheap", data)


def simulate_exogenous_panel(kind, seed):
    """Return a table whose column `x` strongly affects choices, and does not depend on them."""
    rng = np.random.default_rng(seed)
    shape = rng.choice([30, 400]), rng.choice([3, 6, 16]), rng.choice([2, 3, 4])
    person, task, alt = np.indices(shape)
    constants = rng.choice([0, 4]) * rng.standard_normal((shape[0], 1, shape[2]))
    is_favorite = constants == constants.max(axis=2, keepdims=True)
    version = rng.integers(rng.choice([1, 2, 4]), size=shape[0])

    x = {
        "random walk": rng.standard_normal(shape).cumsum(axis=1) / 3 + constants,
        "promotion": rng.random(shape) < 0.15,
        "periodic": (task + alt + rng.integers(4, size=(shape[0], 1, 1))) % 4 < 2,
        "fixed design": rng.integers(rng.choice([2, 4]), size=(4, *shape[1:]))[version],
        "coupon for the favorite": is_favorite & (rng.random(shape) < 0.3),
        "one switch": is_favorite & (task > rng.integers(shape[1], size=(shape[0], 1, 1))),
        "trend": task * (alt - 1) / 4 + rng.normal(0, 0.01, shape),
    }[kind].astype(float)
    z = rng.standard_normal((4, *shape[1:]))[version]

    utility = rng.choice([1, 6]) * x + rng.choice([0, 3]) * z + constants + rng.gumbel(size=shape)
    chosen = utility == utility.max(axis=2, keepdims=True)
    columns = {"person": person, "task": task, "brand": alt, "x": x, "z": z, "chosen": chosen}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


EXOGENOUS_KINDS = [
    "random walk",
    "promotion",
    "periodic",
    "fixed design",
    "coupon for the favorite",
    "one switch",
    "trend",
]


@pytest.mark.parametrize("kind", EXOGENOUS_KINDS)
def test_find_history_columns_ignores_exogenous_columns(kind):
    for seed in range(12):
        assert not detect_columns("x + z", read_panel(simulate_exogenous_panel(kind, seed))), seed
