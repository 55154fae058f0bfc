"""`FormulaEncoder` builds the columns that a formula specifies, and omits unidentified ones."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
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

IS_BUS = TABLE["mode"] == "bus"
IS_CAR = TABLE["mode"] == "car"
IS_RAIL = TABLE["mode"] == "rail"
IS_SOUTH = TABLE["region"] == "south"
EXPECTED_COLUMNS = {
    "price + np.log(time)": {"price": PRICE, "np.log(time)": np.log(TIME)},
    "alt": {"alt[car]": IS_CAR, "alt[rail]": IS_RAIL},
    "0 + mode": {"mode[car]": IS_CAR, "mode[rail]": IS_RAIL},
    "alt:income": {"alt[car]:income": IS_CAR * INCOME, "alt[rail]:income": IS_RAIL * INCOME},
    "alt:time": {
        "alt[bus]:time": IS_BUS * TIME,
        "alt[car]:time": IS_CAR * TIME,
        "alt[rail]:time": IS_RAIL * TIME,
    },
    "time + alt:time": {
        "time": TIME,
        "alt[car]:time": IS_CAR * TIME,
        "alt[rail]:time": IS_RAIL * TIME,
    },
    "price + price:region": {"price": PRICE, "price:region[south]": PRICE * IS_SOUTH},
    "seat": {"seat[plush]": TABLE["seat"] == "plush", "seat[soft]": TABLE["seat"] == "soft"},
    "C(stops)": {"C(stops)[1]": TABLE["stops"] == 1, "C(stops)[2]": TABLE["stops"] == 2},
    "C(stops, levels=[2, 1, 0])": {
        f"C(stops, levels=[2, 1, 0])[{level}]": TABLE["stops"] == level for level in (1, 0)
    },
    "wifi": {"wifi": TABLE["wifi"]},
    "I(wifi & (alt == 'bus'))": {"I(wifi & (alt == 'bus'))": TABLE["wifi"] & IS_BUS},
    "I(time ** 12)": {"I(time ** 12)": TIME.astype(float) ** 12},
    "I(time ** -1)": {"I(time ** (-1))": 1 / TIME},
    "scale(price)": {"scale(price)": (PRICE - PRICE.mean()) / PRICE.std()},
}


@pytest.mark.parametrize("utility", EXPECTED_COLUMNS)
def test_fit_transform_matches_expected_columns(utility):
    expected = pd.DataFrame(EXPECTED_COLUMNS[utility]).astype(float)

    encoder, design = fit_encoder(utility)
    # This subset omits the base alternative and most levels, and has different column means.
    subset_design = encoder.transform(read_mode_table(TABLE.iloc[[2, 1]]))

    assert design.terms == tuple(expected)
    assert_allclose(get_dense_rows(design), expected)
    assert_allclose(get_dense_rows(subset_design), expected[1:3])


@pytest.mark.parametrize(
    "call",
    [
        *(f"np.{name}(price)" for name in ["abs", "exp", "log", "log10", "log1p", "log2", "sqrt"]),
        *("np.maximum(price, 3)", "np.minimum(price, time)", "np.where(price > 4, time, 0)"),
    ],
)
def test_fit_transform_evaluates_numpy_functions(call):
    expected = eval(call, {"np": np, "price": PRICE, "time": TIME})

    assert_allclose(get_dense_rows(build_design(call))[:, 0], expected)


@pytest.mark.parametrize("utility", ["center(price)", "poly(price, 2)", "C(np.where(wifi, 2, 3))"])
def test_transform_reuses_fitted_state(utility):
    encoder, design = fit_encoder(utility)

    subset_design = encoder.transform(read_mode_table(TABLE[3:9]))

    assert_allclose(get_dense_rows(subset_design), get_dense_rows(design)[3:9])


def test_fit_transform_omits_base_and_reference_levels():
    ordered_table = make_mode_table(
        seat=pd.Categorical(TABLE["seat"], ["soft", "unused", "hard", "plush"])
    )
    integer_label_table = make_mode_table(mode=[1, 2, 10] * 40)

    assert build_design("alt + alt:region", base="car").terms == (
        "alt[bus]",
        "alt[rail]",
        "alt[bus]:region[south]",
        "alt[rail]:region[south]",
    )
    assert build_design("seat", ordered_table).terms == ("seat[hard]", "seat[plush]")
    assert build_design("alt", integer_label_table, base="2").terms == ("alt[1]", "alt[10]")
    assert build_design("price", keep_intercept=True).terms == ("Intercept", "price")
    with pytest.raises(ValueError, match=r"'Car' in base=\. Did you mean 'car'"):
        fit_encoder("alt", base="Car")


@pytest.mark.parametrize("dtype", [float, "Int8", "uint8", object, Decimal])
def test_fit_transform_is_invariant_to_dtype(dtype):
    stops = TABLE["stops"].map(Decimal) if dtype is Decimal else TABLE["stops"].astype(dtype)

    for utility in ["C(stops)", "I(stops * 200 - 300)"]:
        actual = build_design(utility, make_mode_table(stops=stops))
        expected = build_design(utility)

        assert actual.terms == expected.terms
        assert_allclose(get_dense_rows(actual), get_dense_rows(expected))


def test_fit_transform_accepts_backticked_names():
    table = make_mode_table(**{"fare ($)": PRICE, "a.b": TIME})

    design = build_design("`fare ($)` + np.log(`a.b`)", table)

    assert_allclose(get_dense_rows(design), np.column_stack([PRICE, np.log(TIME)]))


def test_fit_transform_ignores_missing_values_in_unavailable_rows():
    table = make_mode_table(open=TABLE.index != 4, price=PRICE.mask(TABLE.index == 4))

    _, design = FormulaEncoder.fit_transform(
        "price", read_mode_table(table, available="open"), None
    )

    assert_allclose(get_dense_rows(design)[:, 0], PRICE.drop(4))


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    st.integers(0, 10**6),
    st.sets(
        st.sampled_from(["alt", "price", "seat", "alt:income", "alt:region", "alt:price"]),
        min_size=1,
    ),
)
def test_fit_transform_returns_basis_of_within_task_variation(seed, terms):
    table = make_mode_table(seed).sample(frac=0.9, random_state=seed)
    design = build_design(" + ".join(sorted(terms)), table)
    table = table.sort_index()

    # Expand each term to all of its columns, including those of the reference levels.
    term_blocks = []
    for term in terms:
        block = np.ones((len(table), 1))
        for name in term.replace("alt", "mode").split(":"):
            factor_columns = pd.get_dummies(table[[name]]).to_numpy(float)
            block = (block[:, :, None] * factor_columns[:, None]).reshape(len(table), -1)
        term_blocks.append(block)

    def compute_within_task_rank(*blocks):
        columns = pd.DataFrame(np.hstack(blocks))
        task_means = columns.groupby(table["trip"].to_numpy()).transform("mean")
        return np.linalg.matrix_rank(columns - task_means, 1e-9)

    rows = get_dense_rows(design)
    assert compute_within_task_rank(rows) == len(design.terms)
    assert compute_within_task_rank(*term_blocks) == len(design.terms)
    assert compute_within_task_rank(rows, *term_blocks) == len(design.terms)


def make_invalid_column(column, value):
    """Return overrides for `make_mode_table` that put `value` in row 4 (trip 1, car)."""
    return {column: TABLE[column].astype(object).mask(TABLE.index == 4, value)}


@pytest.mark.parametrize(
    ("utility", "overrides", "message"),
    [
        ("prise", {}, "Unknown column 'prise'.*Did you mean 'price'"),
        ("price + region", {}, r"'region\[south\]' cannot be identified.*'alt:region'"),
        ("price + I(price * 2)", {}, r"'I\(price \* 2\)'.*combination of 'price'"),
        ("alt + car", {"car": IS_CAR}, r"'car'.*combination of 'alt\[car\]'"),
        ("price + zero", {"zero": 0}, "'zero'.*is 0 on every"),
        ("whole", {"whole": PRICE / 7 * 7 / PRICE}, "'whole'.*cancels"),
        ("1", {}, "no term that can be identified"),
        (
            "price",
            make_invalid_column("price", None),
            "'price' has missing.*trip = 1, for mode 'car'. Fill",
        ),
        ("price", make_invalid_column("price", "free"), "'price' holds text.*'free' in trip = 1,"),
        (
            "np.log(price)",
            make_invalid_column("price", "free"),
            "'price' holds text.*'free' in trip = 1,",
        ),
        ("time", {"time": TIME.astype(str) + " min"}, r"'time' holds text.*C\(time\)"),
        ("np.log(price)", make_invalid_column("price", 0), "infinite or undefined in trip = 1,"),
        ("seat", make_invalid_column("seat", "Soft"), "'seat' spells.*'Soft'"),
        ("I(seat == 'soft')", make_invalid_column("seat", "soft "), "'seat' spells.*'soft '"),
        ("I(price * (alt != 'Bus'))", {}, "Unknown alternative 'Bus'.*Did you mean 'bus'"),
        ("I(price * (stops != '1'))", {}, "'stops'.*Remove the quotes"),
        ("day", {"day": pd.Timestamp("2024-01-01")}, "'day' holds dates"),
        ("C(price):C(time)", {}, r"terms, chiefly through 'C\(price\):C\(time\)'"),
        ("C(stops, levels=[0, 1])", {}, "level that levels="),
    ],
)
def test_fit_transform_rejects_invalid_terms(utility, overrides, message):
    with pytest.raises(ValueError, match=message):
        fit_encoder(utility, make_mode_table(**overrides))


def test_fit_transform_rejects_choice_column():
    with pytest.raises(ValueError, match="the choice itself"):
        FormulaEncoder.fit_transform(
            "price + chosen", read_mode_table(TABLE, choice="chosen"), None
        )


@pytest.mark.parametrize(
    ("utility", "new_table", "message"),
    [
        (
            "seat",
            make_mode_table(**make_invalid_column("seat", "bunk")),
            "'seat' holds 'bunk' in trip = 1,.*'hard'",
        ),
        (
            "C(stops)",
            make_mode_table(**make_invalid_column("stops", 7)),
            "'stops' holds 7 in trip = 1,",
        ),
        ("alt", TABLE.replace("rail", "tram"), "'tram'.*fitted data lack"),
        (
            "price",
            make_mode_table(**make_invalid_column("price", "free")),
            "'price' holds text.*'free'",
        ),
        ("I(stops == 1)", make_mode_table(stops="one"), "'stops' holds text"),
        ("price", TABLE.drop(columns="price"), "Unknown column 'price'"),
    ],
)
def test_transform_rejects_invalid_data(utility, new_table, message):
    encoder, _ = fit_encoder(utility)

    with pytest.raises(ValueError, match=message):
        encoder.transform(read_mode_table(new_table))


def test_transform_accepts_new_alternative_without_constants():
    encoder, _ = fit_encoder("price")

    design = encoder.transform(read_mode_table(TABLE.replace("rail", "tram")))

    assert_allclose(get_dense_rows(design)[:, 0], PRICE)


def test_transform_matches_numeric_values_to_text_levels():
    encoder, design = fit_encoder(
        "C(stops)", make_mode_table(stops=TABLE["stops"].astype(str).replace("0", "none"))
    )

    new_design = encoder.transform(read_mode_table(TABLE[:3].assign(stops=[2, 1, 2])))

    assert design.terms == ("C(stops)[2]", "C(stops)[none]")
    assert get_dense_rows(new_design).tolist() == [[1, 0], [0, 0], [1, 0]]


def test_fit_transform_retains_intercept_and_deduplicates_items_in_binary_data():
    items = pd.DataFrame({"film": [4, 3, 2, 1], "kind": list("abab"), "hours": [3, 1, 2, 1]})
    table = pd.DataFrame({"who": [1, 2, 3], "film": [1, 2, 4], "age": [20, 30, 50]})
    data = ChoiceData.from_picks(table, person="who", item="film", items=items)

    encoder, design = FormulaEncoder.fit_transform("kind + hours", data, None)
    assert design.terms == ("Intercept", "kind[b]", "hours")
    assert get_dense_rows(design).tolist() == [[1, 1, 1], [1, 0, 2], [1, 1, 1], [1, 0, 3]] * 3
    assert len(design.dense_matrix) <= len(items)

    new_data = ChoiceData.from_picks(table, person="who", item="film", items=items, observed=False)
    assert get_dense_rows(encoder.transform(new_data)).tolist() == [[1, 1, 1], [1, 0, 2], [1, 0, 3]]

    _, interaction_design = FormulaEncoder.fit_transform("0 + age:hours", data, None)
    expected_products = np.outer([20, 30, 50], [1, 2, 1, 3]).ravel()
    assert_allclose(get_dense_rows(interaction_design)[:, 0], expected_products)

    _, intercept_design = FormulaEncoder.fit_transform("1", data, None)
    assert get_dense_rows(intercept_design).tolist() == [[1]] * 12

    with pytest.raises(ValueError, match="fitted to binary choices"):
        encoder.transform(read_mode_table(TABLE))


def test_parse_utility_lists_referenced_columns():
    utility = "alt:income + np.log(`a b` / time) + I(seat == 'x`y`') + C(time, levels=[1, 2])"

    assert set(formula.parse_utility(utility)[1]) == {"alt", "income", "a b", "time", "seat"}


@pytest.mark.parametrize(
    ("utility", "message"),
    [
        ("price +", "Cannot parse"),
        ("chosen ~ price", "more than one part"),
        ("price | income", "more than one part"),
        ("log(price)", "cannot contain.*np.log"),
        ("I(price.mean())", "cannot contain"),
        ("I(price[0])", "cannot contain"),
        ("{len(price)}", "cannot contain"),
        ("I([p for p in price])", "cannot contain"),
        ("I(lambda: price)", "cannot contain"),
        ("np.log(price, time)", "takes 1 argument"),
        ("np.exp(price, out=time)", "takes 1 argument"),
        ("price ** 2", r"write I\(price \*\* 2\)"),
        ("I(~wifi)", "== 0"),
        ("I(1 < price < 3)", "& and"),
        ("I(alt in ['bus'])", "& and"),
        ("I((price > 1) + (price > 2))", "true and false"),
        ("np.log(2)", "reads no column"),
    ],
)
def test_parse_utility_rejects_invalid_formula(utility, message):
    with pytest.raises(ValueError, match=message):
        formula.parse_utility(utility)


def test_format_formula_round_trips_terms():
    utility = (
        "`a b`:np.log(`c.d`) + {x + np.abs(y)} + I((y | z) > 0) + `0` + C(s, levels=['u', 'v']) + é"
    )
    _, *terms = formula.parse_utility(utility)[0]

    _, *reparsed_terms = formula.parse_utility(formula.format_formula(terms))[0]

    assert reparsed_terms == terms
    with pytest.raises(ValueError, match="cannot express the name 'a`b'"):
        formula.format_formula(formula.parse_utility("0 + columns('*')", ["a`b"])[0])


def test_fit_transform_distinguishes_backticked_name_from_its_substring():
    table = make_mode_table(**{"a b": PRICE, "a b c": TIME, "p": TIME})

    actual = build_design("I(`a b c` * `a b`) + np.log(`p`)", table)
    expected = build_design("I(time * price) + np.log(time)", table)

    assert np.allclose(actual.dense_matrix, expected.dense_matrix)


@pytest.mark.parametrize(
    ("utility", "message"),
    [
        ("np.where(center(price) > 0, center(price), 0)", "centered again"),
        ("I(scale(price) * scale(price))", "centered again"),
        ("poly(price, 100000)", "from 1 to 20"),
    ],
)
def test_fit_transform_rejects_unsupported_stateful_transforms(utility, message):
    with pytest.raises(ValueError, match=message):
        fit_encoder(utility, make_mode_table())
