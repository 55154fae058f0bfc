"""`ChoiceData.from_long`, and the methods that split, modify and compare choice data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from choicezoo import ChoiceData
from tests.support.choice_tables import EXPECTED_TASKS, list_tasks, make_long_table, read_long_table

HYPOTHESIS_SETTINGS = settings(derandomize=True, max_examples=25, deadline=None, database=None)


@pytest.mark.parametrize(
    "chosen",
    [
        [0, 1, 0, 0, 1, 1, 0],
        [0, 1, 0, np.nan, 1, 1, 0],
        [False, True, False, False, True, True, False],
        ["no", "Yes", "no", "no", "YES", "yes ", "no"],
        ["bus", "bus", "rail", "rail", "rail", "car", "car"],
        pd.Categorical(["bus", "bus", "rail", None, "rail", "car", "car"]),
    ],
)
def test_from_long_accepts_choice_encodings(chosen):
    table = make_long_table(chosen=chosen)

    data = read_long_table(table)

    assert list_tasks(data) == EXPECTED_TASKS
    assert_frame_equal(data.to_frame(), make_long_table())
    assert_frame_equal(table, make_long_table(chosen=chosen))


@pytest.mark.parametrize("chosen", [[0, 0, 1, 1], [1, 0, 0, 1]])
def test_from_long_accepts_alternatives_labeled_0_and_1(chosen):
    table = pd.DataFrame({"t": [1, 1, 2, 2], "a": [0, 1, 0, 1], "y": chosen})

    data = ChoiceData.from_long(table, choice="y", alt="a", task="t")

    assert [task[2] for task in list_tasks(data)] == [0, 1]


def test_from_long_and_to_frame_copy_the_table():
    table = make_long_table()
    data = read_long_table(table)

    table.loc[0, "price"] = 99
    frame = data.to_frame()
    frame.loc[1, "price"] = 99

    assert_frame_equal(data.to_frame(), make_long_table())


def test_from_long_accepts_named_and_duplicate_indices():
    named_index_table = make_long_table().set_index(["who", "trip"])
    duplicate_index_table = make_long_table().set_axis([5] * 7)

    assert list_tasks(read_long_table(named_index_table)) == EXPECTED_TASKS
    assert list_tasks(read_long_table(duplicate_index_table)) == EXPECTED_TASKS


def test_from_long_requires_categorical_for_case_sensitive_labels():
    labels = ["a", "A", "A", "a", "b", "a", "A"]

    with pytest.raises(ValueError, match=r"'mode' spells .*'A', 'a'.*category"):
        read_long_table(make_long_table(mode=labels))

    data = read_long_table(make_long_table(mode=pd.Categorical(labels)))
    assert list(data.tasks.alts) == ["A", "a", "b"]


@pytest.mark.parametrize(
    ("overrides", "roles", "message"),
    [
        ({"chosen": [0, 0, 0, 0, 1, 1, 0]}, {}, r"'chosen' marks no choice.*\(bo, 1\)\. Mark"),
        ({"chosen": [1, 1, 0, 0, 1, 1, 0]}, {}, r"'chosen' marks more than one.*\(bo, 1\)\. Mark"),
        ({"chosen": [0, 1, 0, 1, 0, 1, 0]}, {}, r"'chosen'.*'open'.*\(al, 1\)\. Correct"),
        ({"chosen": [0, 2, 0, 0, 1, 1, 0]}, {}, r"'chosen'.*holds 2 in.*\(bo, 1\)\. Recode"),
        ({"chosen": ["tram"] * 2 + ["bus"] * 5}, {}, r"'chosen' holds 'tram' in.*\(bo, 1\), but"),
        ({"chosen": ["car"] + ["bus"] * 6}, {}, r"'chosen'.*varies within.*= \(bo, 1\)\. Give"),
        ({"open": [1, 1, 1, 0, 1, 1, None]}, {}, r"'open' must hold.*\(al, 2\)"),
        ({"open": [0, 0, 1, 0, 1, 1, 1]}, {"choice": None}, r"nothing available.*\(bo, 1\)"),
        ({"n": [2, 1, 1, 1, 1, 3, 3]}, {}, r"'n' varies within a task.*\(bo, 1\)"),
        ({"n": [-2, -2, 1, 1, 1, 3, 3]}, {}, r"'n'.*holds -2 in.*\(bo, 1\)"),
        ({"n": 0}, {}, "'n' is 0 throughout"),
        ({"who": ["bo", None] + ["al"] * 5}, {}, "'who' is blank in rows 2 "),
        ({"trip": [1, "1", 1, 1, 1, 2, 2]}, {}, "'trip' spells one label"),
        ({}, {"person": None}, r"'mode' repeats.*trip = 1.*pass person="),
        ({}, {"alt": "Mode"}, r"Unknown column 'Mode' in alt=\. Did you mean 'mode'"),
        ({}, {"choice": "mode"}, "choice= and alt= both name column 'mode'"),
    ],
)
def test_from_long_rejects_invalid_table(overrides, roles, message):
    with pytest.raises(ValueError, match=message):
        read_long_table(make_long_table(**overrides), **roles)


def test_from_long_rejects_blank_dataframe_row():
    with pytest.raises(ValueError, match="blank in rows 8 "):
        read_long_table(make_long_table().reindex(range(8)))


@st.composite
def generate_panels(draw):
    """Return a shuffled, ragged, unbalanced panel and the expected result of `list_tasks`."""
    labels = draw(st.sampled_from([[-3, 0, 1, 10], ["a b", "bus", "x:[y]", "é"], [0.5, 1, 2, 7]]))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    rows = []
    expected_tasks = []
    for person in labels[: rng.integers(2, 5)]:
        for trip in range(rng.integers(2, 7)):
            alt_indices = np.sort(rng.permutation(4)[: rng.integers(2, 5)])
            choice_set = [labels[index] for index in alt_indices]
            choice = choice_set[rng.integers(len(choice_set))]
            weight = int(rng.integers(1, 4))
            expected_tasks.append((person, choice_set, choice, weight))

            # An unavailable alternative has a row with probability 0.5.
            listed_modes = [mode for mode in labels if mode in choice_set or rng.random() < 0.5]
            rows += [
                (person, trip, mode, int(mode == choice), int(mode in choice_set), weight)
                for mode in listed_modes
            ]
    table = pd.DataFrame(rows, columns=["who", "trip", "mode", "chosen", "open", "n"])
    return table.sample(frac=1, random_state=rng), expected_tasks


def read_generated_panel(table):
    # Generated weights can be constant within each person, which requires `weight_type`.
    return read_long_table(table, weight_type="frequency")


@HYPOTHESIS_SETTINGS
@given(generate_panels())
def test_from_long_is_invariant_to_row_order(panel):
    table, expected_tasks = panel

    data = read_generated_panel(table)
    reversed_data = read_generated_panel(table[table["open"] == 1][::-1])

    assert list_tasks(data) == expected_tasks
    assert_frame_equal(data.to_frame(), table.reset_index(drop=True))
    assert data.tasks.has_same_choices(reversed_data.tasks)


@HYPOTHESIS_SETTINGS
@given(generate_panels(), st.sampled_from(["task", "person"]))
def test_split_partitions_tasks_independently_of_row_order(panel, split_unit):
    table, expected_tasks = panel

    train, test = read_generated_panel(table).split(0.5, split_unit, random_seed=1)
    _, reversed_test = read_generated_panel(table[::-1]).split(0.5, split_unit, random_seed=1)

    assert sorted(list_tasks(train) + list_tasks(test)) == sorted(expected_tasks)
    assert len(train.to_frame()) + len(test.to_frame()) == len(table)
    assert list_tasks(reversed_test) == list_tasks(test)
    if split_unit == "person":
        assert not set(train.tasks.persons) & set(test.tasks.persons)
    else:
        train_task_counts = train.to_frame().groupby("who")["trip"].nunique()
        test_task_counts = test.to_frame().groupby("who")["trip"].nunique()
        assert ((train_task_counts - test_task_counts).abs() <= 1).all()


def test_split_retains_a_training_task_per_person():
    for seed in range(5):
        train, _ = read_long_table(make_long_table()).split(0.9, random_seed=seed)
        assert list(train.tasks.persons) == ["al", "bo"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"test": 20}, "fraction"), ({"by": "row"}, "'row'"), ({"by": "person"}, "one part empty")],
)
def test_split_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        read_long_table(make_long_table()).split(**options)


def test_with_choices_adds_and_validates_choices():
    unobserved_data = read_long_table(make_long_table(choice="kept"), choice=None)

    data = unobserved_data.with_choices(np.array([1, 1, 0]))

    assert unobserved_data.tasks.chosen is None
    assert list_tasks(data) == EXPECTED_TASKS
    assert data.to_frame()["choice_simulated"].tolist() == make_long_table()["chosen"].tolist()
    assert (data.to_frame()["choice"] == "kept").all()
    with pytest.raises(ValueError, match=r"out of range.*\(al, 2\)"):
        unobserved_data.with_choices(np.array([0, 2, 0]))
    with pytest.raises(ValueError, match="each of 3 tasks"):
        unobserved_data.with_choices(np.array([0, 0]))


def test_has_same_choices_ignores_only_attributes():
    data = read_long_table(make_long_table())
    variants = [
        data.with_choices(np.array([0, 1, 0])),
        read_long_table(make_long_table(n=1)),
        read_long_table(make_long_table().replace("rail", "tram")),
        read_long_table(make_long_table(open=1)),
        read_long_table(make_long_table(), choice=None),
    ]

    assert data.tasks.has_same_choices(read_long_table(make_long_table(price=0)).tasks)
    assert not any(data.tasks.has_same_choices(variant.tasks) for variant in variants)
