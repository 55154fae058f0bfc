"""`columns(pattern)` in a formula expands to the columns whose names match a glob pattern."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from choicezoo import ChoiceData
from choicezoo.design import formula
from choicezoo.design.encoders.formula import FormulaEncoder
from tests.support.formula_data import (
    INCOME,
    PRICE,
    TABLE,
    TIME,
    build_design,
    fit_encoder,
    get_dense_rows,
    make_mode_table,
    read_mode_table,
)

SELECTOR_TABLE = make_mode_table(g_b=PRICE, other=TIME**2, g_a=TIME, g_c=TABLE["stops"])


@pytest.mark.parametrize(
    "template",
    ["{}", "{}:income", "income:{}", "{} - g_a", "alt + {} + g_b", "{} ** 2", "0 + wifi * {}"],
)
def test_selector_expands_to_parenthesized_sum_in_table_order(template):
    actual = build_design(template.format("columns('g_*')"), SELECTOR_TABLE)
    expected = build_design(template.format("(g_b + g_a + g_c)"), SELECTOR_TABLE)

    assert actual.terms == expected.terms
    assert_allclose(get_dense_rows(actual), get_dense_rows(expected))


def test_selector_matches_glob_patterns():
    assert build_design('columns( "g_[ac]" )', SELECTOR_TABLE).terms == ("g_a", "g_c")
    assert build_design("columns('g_?') - columns('*[!b]')", SELECTOR_TABLE).terms == ("g_b",)

    # The pattern is in NFD form, and the column name in NFC form.
    accented_table = make_mode_table(**{"café 1": PRICE})
    assert build_design("columns('cafe\u0301 *')", accented_table).terms == ("café 1",)


@pytest.mark.parametrize(
    "name",
    [
        *("fare (€)", "a.b", "crème brûlée", "a:b", "a + b", "it's", "a`b", "a\\", "{x}", "class"),
        *("0", ".", "~", "C(price)", "np.log(time)", "columns('x')", "` + I(1 / 0) + `", "a\nb"),
    ],
)
def test_selector_does_not_parse_column_names(name):
    table = TABLE[["trip", "mode", "time"]].assign(**{name: PRICE})

    encoder, design = fit_encoder("columns('*')", table)
    new_design = encoder.transform(read_mode_table(table))

    assert design.terms == ("time", name)
    assert_allclose(get_dense_rows(new_design), np.column_stack([TIME, PRICE]))


def test_selector_excludes_role_columns():
    table = TABLE[["trip", "mode", "chosen", "price"]].assign(
        who=TABLE["trip"] // 4, open=1, w=INCOME
    )
    data = read_mode_table(table, choice="chosen", person="who", available="open", weight="w")
    assert FormulaEncoder.fit_transform("columns('*')", data, None)[1].terms == ("price",)

    wide_table = pd.DataFrame({"took": list("aba"), "p.a": [1, 2, 3], "p.b": [3, 1, 1], "ok": 1})
    data = ChoiceData.from_wide(
        wide_table, choice="took", attributes={"p": "p.{alt}"}, available={"a": "ok", "b": "ok"}
    )
    assert FormulaEncoder.fit_transform("columns('*')", data, None)[1].terms == ("p",)


def test_selector_orders_table_columns_before_catalog_columns():
    items = pd.DataFrame({"film": [1, 2, 3], "hours": [3, 1, 2]})
    table = pd.DataFrame({"who": [1, 2], "film": [1, 2], "age": [20, 30]})
    data = ChoiceData.from_picks(table, person="who", item="film", items=items)

    _, design = FormulaEncoder.fit_transform("columns('*')", data, None)

    assert design.terms == ("Intercept", "age", "hours")


def test_selector_is_resolved_only_when_fitted():
    encoder, design = fit_encoder("columns('g_*') - g_c", SELECTOR_TABLE)
    new_table = (
        SELECTOR_TABLE[SELECTOR_TABLE.columns[::-1]].drop(columns="g_c").assign(g_new=np.nan)
    )

    new_design = encoder.transform(read_mode_table(new_table))

    assert_allclose(get_dense_rows(new_design), get_dense_rows(design))
    with pytest.raises(ValueError, match="Unknown column 'g_a'"):
        encoder.transform(read_mode_table(SELECTOR_TABLE.drop(columns="g_a")))


def make_indicator_data(column_count):
    """Return binary choice data, and the indicator matrix of its catalog."""
    indicators = np.random.default_rng(0).random((column_count + 200, column_count)) < 0.1
    items = pd.DataFrame(indicators).add_prefix("g_").rename_axis("film")
    table = pd.DataFrame({"who": [1], "film": [1]})
    return ChoiceData.from_picks(table, person="who", item="film", items=items), indicators


def test_selector_accepts_1000_columns():
    data, indicators = make_indicator_data(1000)

    _, design = FormulaEncoder.fit_transform("columns('g_*')", data, None)

    assert np.array_equal(get_dense_rows(design)[:, 1:], indicators)
    with pytest.raises(ValueError, match=r"crosses too many columns, through columns\('g_\*'\)"):
        FormulaEncoder.fit_transform("columns('g_*') ** 3", data, None)


@pytest.mark.parametrize(
    ("utility", "table", "message"),
    [
        (
            "columns('G_*')",
            SELECTOR_TABLE,
            r"columns\('G_\*'\) matches no column. It can match 'g_b', 'g_a'",
        ),
        ("columns('trip')", SELECTOR_TABLE, "matches no column.*never the choice, the ids"),
        ("columns('g_*') - g_z", SELECTOR_TABLE, "Unknown column 'g_z'"),
        ("columns('?')", make_mode_table(**{"1": PRICE}), "matches '1'.*Rename"),
        ("columns('?')", TABLE.rename(columns={"price": 7}), "matches 7.*add_prefix"),
        ("columns('a*')", make_mode_table(alt=PRICE), "matches 'alt'.*Rename"),
        ("I(time) + columns('I*')", make_mode_table(**{"I(time)": PRICE}), r"matches 'I\(time\)'"),
    ],
)
def test_selector_rejects_invalid_selection(utility, table, message):
    with pytest.raises(ValueError, match=message):
        fit_encoder(utility, table)


@pytest.mark.parametrize(
    "utility",
    [
        *("columns(g_*)", "columns(g)", "columns()", "columns('a', 'b')", "columns('a' + 'b')"),
        *("np.log(columns('g_*'))", "{2 * columns('g_*')}", "columns(f'{price}')"),
    ],
)
def test_selector_requires_standalone_call_with_one_literal(utility):
    with pytest.raises(ValueError, match="one pattern in quotes"):
        formula.parse_utility(utility)
