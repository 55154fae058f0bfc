"""Readers reject ambiguous input, and the remedy in the error message resolves the ambiguity."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import choicezoo as cz
from choicezoo import ChoiceData
from choicezoo.data.read_table import read_table


def write_text_table(directory, separator, **columns):
    path = directory / "table.csv"
    pd.DataFrame({"id": 1, **columns}).to_csv(path, sep=separator, index=False)
    return path


@pytest.mark.parametrize(
    ("separator", "cost", "other_column"),
    [
        ("\t", ["1.250", "950"], "a"),
        (",", ["1.250", "950"], "a"),
        (";", ["1.250", "950"], "2.1"),
        ("\t", ["1,250", "950"], "1,3"),
        (",", ["-1.499", "-999"], "0.5"),
        (";", ["12,000", "0"], "0,5"),
        ("|", ["1.499", "2.999"], "a"),
        (";", ["1.250", "2.500"], "2.1"),
    ],
)
def test_read_table_rejects_ambiguous_thousands_separator(tmp_path, separator, cost, other_column):
    with pytest.raises(ValueError, match=r"Column 'cost'.*decimals or thousands"):
        read_table(write_text_table(tmp_path, separator, cost=cost, other=other_column))


@pytest.mark.parametrize(
    ("separator", "cost", "other_column", "expected"),
    [
        (",", ["1.250", "2.500"], "a", [1.25, 2.5]),
        (",", ["1.125", "2"], "a", [1.125, 2]),
        ("\t", ["1.250", "0.875"], "a", [1.25, 0.875]),
        ("\t", ["1.459", "1.729"], "2.5", [1.459, 1.729]),
        ("\t", ["1.250", "2.500"], "0.125", [1.25, 2.5]),
        (";", ["1,250", "950,000", "0,500"], "a", [1.25, 950, 0.5]),
    ],
)
def test_read_table_accepts_three_decimals(tmp_path, separator, cost, other_column, expected):
    table = read_table(write_text_table(tmp_path, separator, cost=cost, other=other_column))

    assert table["cost"].tolist() == expected


def test_read_table_checks_thousands_in_text_cells_of_a_workbook(tmp_path):
    path = tmp_path / "book.xlsx"
    pd.DataFrame({"id": [1, 2], "cost": [1.255, 950]}).to_excel(path, index=False)
    assert read_table(path)["cost"].tolist() == [1.255, 950]

    pd.DataFrame({"id": [1, 2], "cost": ["1.255", 950]}).to_excel(path, index=False)
    with pytest.raises(ValueError, match=r"Column 'cost'.*decimals or thousands"):
        read_table(path)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_read_table_ignores_hidden_sheets(tmp_path, state):
    path = tmp_path / "book.xlsx"
    expected = pd.DataFrame({"id": [1, 2], "cost": [3, 4]})

    def write_workbook(hidden_table, visible_table):
        with pd.ExcelWriter(path, engine="openpyxl") as writer:
            hidden_table.to_excel(writer, sheet_name="draft", index=False)
            visible_table.to_excel(writer, sheet_name="final", index=False)
            writer.book["draft"].sheet_state = state
            writer.book.active = 1

    for hidden_table in (expected * 10, expected.assign(note="old")):
        write_workbook(hidden_table, expected)
        assert_frame_equal(read_table(path), expected)

    write_workbook(expected, pd.DataFrame({"Notes": ["See the draft"]}))
    with pytest.raises(ValueError, match="hidden sheets 'draft'"):
        read_table(path)


def read_events(times):
    table = pd.DataFrame({"person": 1, "item": list("abab"), "day": times})
    return ChoiceData.from_events(table, person="person", item="item", time="day")


@pytest.mark.parametrize(
    ("times", "expected_days"),
    [
        ([20240130, 20240131, 20240201, 20240202], 2),
        (["20231230", "20231231", "20240101", "20240102"], 2),
        ([202401311200.0, 202402010000.0, 202402011200.0, 202402020000.0], 1),
        ([202311, 202312, 202401, 202402], 61),
        ([202351, 202352, 202401, 202402], 14),
        ([30012024, 31012024, 1022024, 2022024], 2),
    ],
)
def test_from_events_rejects_dates_written_as_integers(times, expected_days):
    with pytest.raises(ValueError, match=r"Column 'day'.*look like dates") as error:
        read_events(times)

    conversion_code = str(error.value).split("Convert them with ")[1].split(". If")[0]
    dates = eval(conversion_code, {"pandas": pd, "column": pd.Series(times)})
    assert read_events(dates).to_frame()["elapsed"][:2].max() == 1440 * expected_days


@pytest.mark.parametrize(
    ("first_time", "step"), [(20240110, 1), (20240130, 1), (1_700_000_000, 3600), (19750, 70)]
)
def test_from_events_accepts_evenly_spaced_numbers(first_time, step):
    elapsed = read_events(first_time + step * np.arange(4)).to_frame()["elapsed"]
    assert sorted(elapsed) == [step, step, 2 * step, 2 * step]


def test_next_events_rejects_an_integer_date_in_the_next_month():
    with pytest.raises(ValueError, match="look like dates"):
        read_events([20240128, 20240129, 20240130, 20240131]).next_events(at=20240201)


def make_wide_table(**columns):
    prices = {"price_bus": [1, 2, 3], "price_car": [4, 5, 6]}
    return pd.DataFrame({"who": [1, 2, 3], "mode": ["bus", "bus", "car"], **prices, **columns})


WIDE_ARGUMENTS = {"choice": "mode", "attributes": {"price": "price_{alt}"}}


def test_from_wide_rejects_a_never_chosen_pattern_match():
    table = make_wide_table(price_paid=[1, 2, 6])
    with pytest.raises(ValueError, match="alternative 'paid' from column 'price_paid'") as error:
        ChoiceData.from_wide(table, **WIDE_ARGUMENTS)

    attributes = {"price": {"bus": "price_bus", "car": "price_car"}}
    assert f"attributes={attributes}" in str(error.value)
    assert "available={'paid': 1}" in str(error.value)

    data = ChoiceData.from_wide(table, choice="mode", attributes=attributes)
    assert data.to_frame()["price"].tolist() == [1, 4, 2, 5, 3, 6]

    data = ChoiceData.from_wide(table, **WIDE_ARGUMENTS, available={"paid": 1})
    assert list(data.tasks.alts) == ["bus", "car", "paid"]


def test_from_wide_rejects_a_match_of_two_patterns_in_a_ranking():
    table = make_wide_table(price_mean=3, time_bus=1, time_car=2, time_mean=3)
    table = table.assign(rank_bus=1, rank_car=2)
    attributes = {"price": "price_{alt}", "time": "time_{alt}"}
    with pytest.raises(ValueError, match="alternative 'mean'"):
        ChoiceData.from_wide(table, choice="rank_{alt}", ranked=True, attributes=attributes)


def test_from_wide_accepts_a_never_chosen_numbered_alternative():
    table = pd.DataFrame({"mode": [1, 2], "price_1": 1, "price_2": 2, "price_3": 3})
    assert list(ChoiceData.from_wide(table, **WIDE_ARGUMENTS).tasks.alts) == [1, 2, 3]
    with pytest.raises(ValueError, match="alternative 2023"):
        ChoiceData.from_wide(table.rename(columns={"price_3": "price_2023"}), **WIDE_ARGUMENTS)


def test_partitions_confirm_alternatives_across_files(tmp_path):
    def read_partitions(table):
        table[:2].to_parquet(tmp_path / "a.parquet")  # "car" is never chosen in this file
        table[2:].to_parquet(tmp_path / "b.parquet")
        return cz.Partitions.from_wide(tmp_path, person="who", **WIDE_ARGUMENTS)

    assert read_partitions(make_wide_table()).read(0).to_frame()["price"].tolist() == [1, 4, 2, 5]
    with pytest.raises(ValueError, match="alternative 'paid'"):
        read_partitions(make_wide_table(price_paid=1))


def read_responses(responses, unlisted_tasks=()):
    """Read a task for each response. The tasks in `unlisted_tasks` have no outside row."""
    rows = [
        (task, label, int(label == response))
        for task, response in enumerate(responses)
        for label in ("a", "b", "stop")
        if label != "stop" or task not in unlisted_tasks
    ]
    table = pd.DataFrame(rows, columns=["task", "alt", "y"])
    return ChoiceData.from_long(table, choice="y", alt="alt", task="task", outside="stop")


@pytest.mark.parametrize("unlisted_tasks", [(), (0, 1, 3)])
def test_from_long_rejects_a_skipped_task(unlisted_tasks):
    with pytest.raises(ValueError, match=r"'y' marks the outside.*nothing in task = 1, 3\. "):
        read_responses(["a", None, "stop", None], unlisted_tasks)


def test_from_long_accepts_one_convention_for_the_outside_option():
    for responses in (["a", "stop", "stop"], ["a", None, None]):
        assert list(read_responses(responses).chosen_labels) == ["a", "stop", "stop"]
