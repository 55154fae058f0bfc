"""`ChoiceData.from_picks`: binary choices, with an optional catalog of items."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from choicezoo import ChoiceData
from tests.support.choice_tables import list_tasks


def make_catalog():
    return pd.DataFrame({"film": [30, 10, 20], "year": [1993, 1991, 1992]})


def make_binary_table(**overrides):
    columns = {"who": ["bo", "al", "al"], "film": [10, 30, 20], "age": [50, 20, 20]}
    return pd.DataFrame(columns).assign(**overrides)


def read_binary_table(table, **options):
    defaults = {"items": make_catalog()}
    return ChoiceData.from_picks(table, person="who", item="film", **defaults | options)


def test_from_picks_treats_unlisted_items_as_negative_responses():
    table = make_binary_table(stars=[5, 4, 3])
    items = make_catalog()

    frame = read_binary_table(table, items=items).to_frame().sort_values(["who", "film"])

    assert frame["picked"].tolist() == [0, 1, 1, 1, 0, 0]
    assert frame["year"].tolist() == [1991, 1992, 1993] * 2
    assert frame["age"].tolist() == [20] * 3 + [50] * 3
    assert frame["stars"].fillna(0).tolist() == [0, 3, 4, 5, 0, 0]
    assert_frame_equal(table, make_binary_table(stars=[5, 4, 3]))
    assert_frame_equal(items, make_catalog())


@pytest.mark.parametrize(
    "items",
    [make_catalog(), make_catalog().set_index("film"), make_catalog().astype({"film": str}), None],
)
def test_from_picks_reads_response_column(items):
    table = make_binary_table(liked=["yes", "no", "yes"])
    catalog_columns = {} if items is None else {"year": [1991, 1993, 1992]}

    data = read_binary_table(table, picked="liked", items=items)

    assert list_tasks(data) == [("al", [20], 20, 1), ("al", [30], None, 1), ("bo", [10], 10, 1)]
    assert_frame_equal(data.to_frame(), make_binary_table(liked=[1, 0, 1], **catalog_columns))


def test_from_picks_accepts_unobserved_responses():
    data = read_binary_table(make_binary_table(), observed=False)

    assert data.tasks.chosen is None
    assert_frame_equal(data.to_frame(), make_binary_table(year=[1991, 1993, 1992]))
    assert data.with_choices(np.array([0, -1, -1])).to_frame()["picked"].tolist() == [0, 0, 1]


def test_split_preserves_positive_rate_per_person():
    items = pd.DataFrame({"film": range(50), "year": range(1950, 2000)})
    table = pd.DataFrame({"who": ["al"] * 10 + ["bo"] * 25, "film": range(35)})

    train, test = read_binary_table(table, items=items).split(0.2, random_seed=0)

    for frame, row_count in [(train.to_frame(), 80), (test.to_frame(), 20)]:
        assert len(frame) == row_count
        assert frame.groupby("who")["picked"].mean().tolist() == [0.2, 0.5]
        assert (frame["year"] == frame["film"] + 1950).all()


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"film": [10, 99, 20]}, {}, "'film' holds items that the catalog lacks: 99"),
        ({"film": [10, 20, 20]}, {}, r"more than once.*\(al, 20\)"),
        ({"year": 1}, {}, "Both the table and the catalog.*'year'"),
        ({"picked": 0}, {}, "Pass picked='picked'"),
        ({"stars": [1, 4, 0]}, {"picked": "stars"}, r"'stars'.*holds 4 in.*\(al, 30\)"),
        ({}, {"items": None}, "Pass picked="),
        ({}, {"items": make_catalog().assign(film=10)}, "'film' of the catalog repeats 10"),
        ({}, {"items": make_catalog().assign(film=[10, None, 20])}, "catalog.*'film' is blank"),
        ({}, {"items": make_catalog()[["year"]]}, "catalog needs the column 'film'"),
    ],
)
def test_from_picks_rejects_invalid_table(overrides, options, message):
    with pytest.raises(ValueError, match=message):
        read_binary_table(make_binary_table(**overrides), **options)


def test_chosen_labels_rejects_binary_choices():
    data = read_binary_table(make_binary_table())

    with pytest.raises(ValueError, match="chosen_labels needs observed choices from choice sets"):
        _ = data.chosen_labels
