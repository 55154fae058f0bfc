"""Estimates and predictions are invariant to the representation of the input table."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import choicezoo as cz
from tests.support.model_cases import CASES, NESTS, UTILITY, read_data, simulate_table

TABLE = simulate_table(CASES["latent"], 40, 8, seed=5)
MODELS = [cz.NestedLogit(UTILITY, NESTS), cz.LatentClass(UTILITY, 2)]


def compute_statistics(model, data):
    """Return the log-likelihood, summary array and scored log-likelihood of an estimate."""
    estimate = model.estimate(data, random_seed=0)
    return estimate.loglik, estimate.summary().to_numpy(), estimate.score()["loglik"]


def assert_same_estimates(data, reference_table=TABLE, models=MODELS):
    for model, reference_model in zip(models, MODELS, strict=True):
        actual_statistics = compute_statistics(model, data)
        expected_statistics = compute_statistics(reference_model, read_data(reference_table, False))
        for actual, expected in zip(actual_statistics, expected_statistics, strict=True):
            # The standard error of a parameter at its bound is NaN.
            assert np.allclose(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


def make_column_transform(column, compute_values):
    return lambda table: table.assign(**{column: compute_values(table)})


def get_chosen_labels(table):
    labels = table["alt"].where(table["choice"] == 1)
    return labels.groupby([table["person"], table["task"]]).transform("first")


def format_choices_as_text(table):
    positive_text, negative_text = np.tile([["Yes", "YES"], ["no", "No"]], 800)
    return np.where(table["choice"], positive_text, negative_text)


TABLE_TRANSFORMS = {
    "text ids": make_column_transform("person", lambda table: table["person"].map("R_{}x".format)),
    "ids with gaps": make_column_transform("person", lambda table: table["person"] ** 2 + 1000),
    "leading zeros": make_column_transform(
        "person", lambda table: table["person"].map("{:04d}".format)
    ),
    "globally unique task ids": make_column_transform(
        "task", lambda table: 8 * table["person"] + table["task"] + 1
    ),
    "unsorted": lambda table: table.sample(frac=1, random_state=0),
    "duplicate index": lambda table: table.set_axis(table["person"].to_numpy()),
    "booleans": make_column_transform("choice", lambda table: table["choice"] == 1),
    "yes and no": make_column_transform("choice", format_choices_as_text),
    "chosen label": make_column_transform("choice", get_chosen_labels),
    "categoricals": lambda table: table.astype(
        dict.fromkeys(["person", "task", "alt"], "category")
    ),
    "nullable types": lambda table: table.convert_dtypes(),
    "polars": pl.from_pandas,
}


@pytest.mark.parametrize("transform_name", TABLE_TRANSFORMS)
def test_estimate_is_invariant_to_table_representation(transform_name):
    table = TABLE_TRANSFORMS[transform_name](TABLE)

    data = cz.ChoiceData.from_long(table, choice="choice", alt="alt", task="task", person="person")

    assert_same_estimates(data)


FILE_WRITERS = {
    "continental.csv": lambda table, path: table.to_csv(path, sep=";", decimal=",", index=False),
    "tabs.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "windows.csv": lambda table, path: table.to_csv(
        path, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "titled.csv": lambda table, path: path.write_text(
        "Wave 2\n\n" + table.to_csv(index=False) + "\n\n"
    ),
    "book.xlsx": lambda table, path: table.to_excel(path, index=False),
    "table.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("filename", FILE_WRITERS)
def test_estimate_is_invariant_to_file_format(filename, tmp_path):
    path = tmp_path / filename
    FILE_WRITERS[filename](TABLE, path)

    data = cz.ChoiceData.from_long(path, choice="choice", alt="alt", task="task", person="person")

    assert_same_estimates(data)


def test_estimate_is_invariant_to_column_names():
    names = {"a": "travel.time", "b": "out of pocket", "c": "durée", "person": "n° client"}
    data = cz.ChoiceData.from_long(
        TABLE.rename(columns=names), choice="choice", alt="alt", task="task", person="n° client"
    )
    utility = "travel.time + `out of pocket` + durée"

    assert_same_estimates(data, models=[cz.NestedLogit(utility, NESTS), cz.LatentClass(utility, 2)])


def test_estimate_treats_unavailable_rows_as_absent_in_empty_nest():
    is_unavailable = TABLE["alt"].isin(NESTS["odd"]) & (TABLE["task"] < 4) & (TABLE["choice"] == 0)
    assert (is_unavailable.groupby([TABLE["person"], TABLE["task"]]).sum() == 2).any()
    table = TABLE.assign(available=(~is_unavailable).astype(int))
    table.loc[is_unavailable, ["a", "b", "c"]] = np.nan

    assert_same_estimates(read_data(table, False), TABLE[~is_unavailable])


def test_estimate_is_invariant_to_singleton_choice_sets():
    singleton_tasks = TABLE[TABLE["choice"] == 1].assign(task=lambda table: table["task"] + 100)

    assert_same_estimates(read_data(pd.concat([TABLE, singleton_tasks]), False))


def test_predict_gives_duplicate_alternatives_equal_probability():
    duplicate_rows = TABLE[TABLE["alt"] == "t"].assign(alt="u", choice=0)

    for model in MODELS:
        data = read_data(pd.concat([TABLE, duplicate_rows]), False)
        table = model.estimate(data, random_seed=0).predict()
        probabilities = table.pivot(index=["person", "task"], columns="alt", values="probability")

        assert np.allclose(probabilities["t"], probabilities["u"])
        assert np.allclose(probabilities.sum(axis=1), 1)


def test_predict_accepts_subset_of_levels_and_alternatives():
    table = TABLE.assign(brand=np.random.default_rng(0).choice(list("xyz"), len(TABLE)))
    estimate = cz.MNL("alt + brand + a").estimate(read_data(table, False))
    subset = table[(table["brand"] != "x") & (table["alt"] != "p")].drop(columns="choice")
    probabilities = estimate.predict()["probability"][subset.index]
    task_totals = probabilities.groupby([subset["person"], subset["task"]]).transform("sum")
    expected = probabilities / task_totals

    assert np.allclose(estimate.predict(read_data(subset, False))["probability"], expected)
    with pytest.raises(ValueError, match="'brand' holds 'w'"):
        estimate.predict(read_data(subset.assign(brand="w"), False))


@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(st.integers(0, 2**32), st.floats(-6, 6), st.permutations("pqrst"), st.booleans())
def test_estimate_is_invariant_to_order_labels_units_and_layout(seed, exponent, labels, is_wide):
    label_map = dict(zip("pqrst", labels, strict=True))
    table = TABLE.assign(a=TABLE["a"] * 10**exponent, alt=TABLE["alt"].map(label_map))
    table = table.sample(frac=1, random_state=np.random.default_rng(seed))
    data = read_data(table, False)
    if is_wide:
        table["choice"] = get_chosen_labels(table)
        table = table.pivot(index=["person", "task", "choice"], columns="alt", values=list("abc"))
        table.columns = table.columns.map(".".join)
        patterns = {term: term + ".{alt}" for term in "abc"}
        data = cz.ChoiceData.from_wide(table, choice="choice", attributes=patterns, person="person")
    nests = {nest: [label_map[alt] for alt in alts] for nest, alts in NESTS.items()}
    models = [cz.NestedLogit(UTILITY, nests), MODELS[1]]

    for model, reference_model in zip(models, MODELS, strict=True):
        actual_loglik = compute_statistics(model, data)[0]
        expected_loglik = compute_statistics(reference_model, read_data(TABLE, False))[0]
        assert actual_loglik == pytest.approx(expected_loglik)
