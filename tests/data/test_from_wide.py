"""`ChoiceData.from_wide`: tables with one row per task."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from choicezoo import ChoiceData
from tests.support.choice_tables import EXPECTED_TASKS, list_tasks, make_long_table, read_long_table


def make_wide_table(**overrides):
    columns = {
        "who": ["al", "al", "bo"],
        "took": ["rail", "car", "bus"],
        "price.bus": [2.5, 1.5, 2.0],
        "price.car": [np.nan, 5.0, 4.0],
        "price.rail": [3.0, 9.0, 9.0],
        "has_car": [0, 1, 1],
        "has_rail": ["yes", "no", "no"],
        "n": [1, 3, 2],
    }
    return pd.DataFrame(columns).assign(**overrides)


def read_wide_table(table, **options):
    defaults = {"choice": "took", "attributes": {"price": "price.{alt}"}, "available": "has_{alt}"}
    return ChoiceData.from_wide(table, person="who", weight="n", **defaults | options)


def test_from_wide_matches_from_long():
    table = make_wide_table()

    data = read_wide_table(table)
    frame = data.to_frame()

    assert list_tasks(data) == EXPECTED_TASKS
    assert data.tasks.has_same_choices(read_long_table(make_long_table()).tasks)
    assert list(frame) == ["task", "alt", "took", "who", "n", "price"]
    assert frame["price"].tolist() == [2.5, 3.0, 1.5, 5.0, 2.0, 4.0]
    assert_frame_equal(table, make_wide_table())
    assert read_wide_table(table.drop(columns="took"), choice=None).tasks.chosen is None


def test_from_wide_accepts_dicts_of_columns_and_constants():
    table = make_wide_table(took=[3.0, 2.0, 1.0])
    attributes = {"price": {1: "price.bus", 2: "price.car", 3: 0}}

    data = read_wide_table(table, attributes=attributes, available={2: "has_car"})

    assert [task[2] for task in list_tasks(data)] == [3, 2, 1]
    assert data.to_frame()["price"].tolist() == [2.5, 0, 1.5, 5, 0, 2, 4, 0]


def test_from_wide_assigns_column_to_longest_pattern():
    table = pd.DataFrame({"y": [2], "p_1": [3], "p_2": [4], "p_sq_1": [9], "p_sq_2": [16]})

    data = ChoiceData.from_wide(table, choice="y", attributes={"p": "p_{alt}", "q": "p_sq_{alt}"})

    assert data.to_frame()[["alt", "p", "q"]].to_numpy().tolist() == [[1, 3, 9], [2, 4, 16]]


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"took": ["rail", "tram", "bus"]}, {}, r"'took' holds 'tram' in.*\(al, 1\).*Remove"),
        ({"took": ["rail", None, "bus"]}, {}, r"'took' holds nan in.*\(al, 1\)"),
        ({"took": "car"}, {}, r"'took'.*unavailable in.*\(al, 0\)\. Correct"),
        ({"task": 1}, {}, r"'task'.*repeats in.*\(al, 1\)"),
        ({"price": 1}, {}, "needs the name 'price'"),
        ({}, {"attributes": {"task": "price.{alt}"}}, "needs the name 'task'"),
        ({}, {"attributes": {"price": "cost.{alt}"}}, "No column matches 'cost"),
        ({}, {"attributes": {"price": {"bus": "price_bus"}}}, "Did you mean 'price.bus'"),
        ({}, {"available": {"Car": "has_car"}}, "'Car', 'car'"),
    ],
)
def test_from_wide_rejects_invalid_table(overrides, options, message):
    with pytest.raises(ValueError, match=message):
        read_wide_table(make_wide_table(**overrides), **options)
