"""Ambiguous or unbounded formulas are rejected, and their explicit equivalents are evaluated."""

import numpy as np
import pandas as pd
import pytest
from formulaic import Formula
from numpy.testing import assert_allclose

import choicezoo as cz
from choicezoo.design import formula
from choicezoo.models.options import CoefficientOptions
from tests.support.commute_estimates import read_commutes
from tests.support.formula_data import (
    PRICE,
    TABLE,
    TIME,
    build_design,
    fit_encoder,
    get_dense_rows,
    make_mode_table,
    read_mode_table,
)

WIFI = TABLE["wifi"].astype(int)
AMBIGUOUS_FORMULAS = {
    "time + 0.01:price": "constant 0.01",
    "time + price*0.01": r"Write I\(0.01 \* cost\)",
    "alt:(time:2)": "constant 2",
    "time/60": "constant 60",
    "time - 30": "constant 30",
    "1/time": "constant 1",
    "time + price:(0)": "has no term",
    "time + 0:price": "removes",
    "alt - time - price": "removes 'time'",
    "-price + time": "removes 'price'",
    "time + (-price)": "removes 'price'",
    "time:(-price)": "removes 'price'",
    "alt:(time - 1)": "removes '1'",
    "time + price - (price + stops)": "removes 'stops'",
    "price + price:price": "crosses 'price' with itself",
    "price*price": "crosses 'price' with itself",
    "(time + price):price": "crosses 'price' with itself",
    "np.log(time):alt:np.log( time )": "with itself",
    "(time)**2": r"write I\(time \*\* 2\)",
    "(time:price)^2": "leave 'time:price' unchanged",
    "(time + price)**0.5": "positive integer",
    "(time + price)**(2 + 1)": "positive integer",
    "I(time > 30 | wifi)": "applied before a comparison",
    "I(wifi & stops == 0)": "applied before a comparison",
    "np.where(time > 30 & wifi, price, 0)": "applied before a comparison",
    "{(wifi) | `a b` > 0}": "applied before a comparison",
    "I((stops == 1) | 2)": "not constants",
    "I(wifi^3)": "exclusive or",
    "I((time > 30)^2)": "exclusive or",
    "I((wifi & (time > 30)) + (price > 2))": "true and false",
    "I((time > 30) * (stops > 0) + (price > 2))": "true and false",
    "I(-((time > 30) | (price > 2)))": "true and false",
}


@pytest.mark.parametrize("utility", AMBIGUOUS_FORMULAS)
def test_parse_utility_rejects_ambiguous_formulas(utility):
    with pytest.raises(ValueError, match=AMBIGUOUS_FORMULAS[utility]):
        cz.MNL(utility)


def test_person_formulas_reject_ambiguous_formulas():
    with pytest.raises(ValueError, match=r"In covariates=.*constant 0\.001"):
        cz.MixedLogit("price", covariates={"price": "0.001:income"})
    with pytest.raises(ValueError, match=r"In membership=.*removes 'age'"):
        cz.LatentClass("price", 2, membership="income - age")


EXPECTED_COLUMNS = {
    "I(0.01 * price)": 0.01 * PRICE,
    "I(price ** 2)": PRICE**2,
    "I((time > 30) | wifi)": np.maximum(TIME > 30, WIFI),
    "I((wifi | (stops > 0)) == 0)": (WIFI == 0) & (TABLE["stops"] == 0),
    "I((time > 30) ^ wifi)": (TIME > 30) != WIFI,
    "I(1 * ((time > 30) & wifi) + (price > 2))": (TIME > 30) * WIFI + (PRICE > 2).astype(int),
    "I(time * 10 ** -3 * np.log(2 ** 10))": TIME * np.log(1024) / 1000,
    "time * price - time - price:time": PRICE,
    "(0 + time):price - 1": TIME * PRICE,
}


@pytest.mark.parametrize("utility", EXPECTED_COLUMNS)
def test_fit_transform_evaluates_explicit_formulas(utility):
    assert_allclose(
        get_dense_rows(build_design(utility)).T, [EXPECTED_COLUMNS[utility].astype(float)]
    )


@pytest.mark.parametrize("utility", ["price/income", "alt + np.log(time) / (price + stops)"])
def test_fit_transform_rejects_nesting_of_two_quantities(utility):
    with pytest.raises(ValueError, match=r"does not divide.*I\(a / b\)"):
        fit_encoder(utility)


@pytest.mark.parametrize(
    ("parent", "child"),
    [("alt", "price"), ("price", "region"), ("price", "wifi"), ("price", "I(time > 30)")],
)
def test_fit_transform_nests_factors_and_indicators(parent, child):
    expected = build_design(f"{parent} + {parent}:{child}")

    assert_allclose(get_dense_rows(build_design(f"{parent} / {child}")), get_dense_rows(expected))


def test_fit_transform_rejects_removal_outside_the_selection():
    table = make_mode_table(g_a=PRICE, g_b=TIME)

    for utility in ["columns('g_*') - time", "columns('g_*') - columns('t*')"]:
        model = cz.MNL(utility)
        with pytest.raises(ValueError, match="removes 'time'"):
            fit_encoder(model.utility, table)


@pytest.mark.parametrize("utility", ["(a + b + c) ** 2", "(d + a:b + c) ** 5", "a / (b + c) * d"])
def test_parse_utility_orders_terms_as_formulaic_does(utility):
    assert str(formula.parse_utility(utility)[0]) == str(Formula(utility))


def test_parse_utility_expands_a_large_exponent():
    assert build_design("(time + price)**99999999").terms == ("time", "price", "time:price")


UNBOUNDED_FORMULAS = [
    "I(time * 9**9**9)",
    "I(time * I(9)**I(9)**I(9))",
    "I(time * (((9**99)**99)**99)**99)",
    "np.log(time + (1 << 10**11))",
    "C(stops, levels=[0] * 10**11)",
    "I(np.where(wifi, 10**30, 1) ** 10**30)",
    "*".join(f"x{index}" for index in range(60)),
]


@pytest.mark.parametrize("utility", UNBOUNDED_FORMULAS)
def test_parse_utility_rejects_unbounded_computation(utility):
    with pytest.raises(ValueError, match=r"too large|too many columns"):
        cz.MNL(utility)


def test_fit_transform_counts_polynomial_columns_before_allocation():
    with pytest.raises(ValueError, match="generates 160,001 terms"):
        fit_encoder("poly(time, 20):poly(price, 20):poly(income, 20):poly(stops, 20)")


def standardize_column(column):
    return (column - column.mean()) / column.std()


@pytest.mark.parametrize("names", [("cost ($)", "cost (%)"), ("a.b", "a b"), ("a-b", "a_b")])
def test_fit_transform_keeps_separate_state_for_similar_names(names):
    table = make_mode_table(**{names[0]: PRICE, names[1]: TIME})
    first_term, second_term = (f"scale(`{name}`)" for name in names)
    encoder, design = fit_encoder(
        f"{first_term} + {second_term} + I({first_term} * {second_term})", table
    )
    expected = np.column_stack(
        [
            standardize_column(PRICE),
            standardize_column(TIME),
            standardize_column(PRICE) * standardize_column(TIME),
        ]
    )

    assert design.terms[0] == first_term
    assert encoder.get_term_columns() == [names[:1], names[1:], names]
    assert_allclose(get_dense_rows(design), expected)
    assert_allclose(get_dense_rows(encoder.transform(read_mode_table(table[3:9]))), expected[3:9])


@pytest.mark.parametrize(
    ("name", "expected_terms"),
    [
        ("alt", ["alt[car]", "alt[rail [express]]"]),
        ("alt:income", ["alt[car]:income", "alt[rail [express]]:income"]),
        ("price", ["price"]),
        ("price[peak]", ["price[peak]"]),
        (
            "C(stops, levels=[2, 1, 0])",
            [f"C(stops, levels=[2, 1, 0])[{level}]" for level in (1, 0)],
        ),
        ("poly(time, 2)", ["poly(time, 2)[1]", "poly(time, 2)[2]"]),
    ],
)
def test_resolve_terms_matches_terms_by_structure(name, expected_terms):
    table = make_mode_table(**{"price[peak]": PRICE**2}).replace("rail", "rail [express]")
    utility = (
        "alt + alt:income + price + `price[peak]` + C(stops, levels=[2, 1, 0]) + poly(time, 2)"
    )
    encoder, design = fit_encoder(utility, table)

    for candidate in (design, encoder.transform(read_mode_table(table))):
        random_indices = CoefficientOptions(random=[name]).resolve_terms(candidate).random_indices
        assert [design.terms[index] for index in random_indices] == expected_terms


def test_resolve_terms_applies_covariates_to_level_with_brackets():
    table = TABLE.replace("car", "car]:[van").assign(person=TABLE["trip"])
    model = cz.MixedLogit("alt + price", random=["alt", "price"], covariates={"alt": "income"})
    design = model._create_problem(
        read_mode_table(table, person="person"), for_estimation=False
    ).design

    covariate_mask = model._coefficient_options.resolve_terms(design).covariate_mask

    assert covariate_mask.ravel().tolist() == [True, True, False]


def test_fit_transform_finds_reference_levels_by_structure():
    # The name of the second level contains the term name of the reference level, seat[a].
    table = make_mode_table(
        seat=TABLE["seat"].map({"hard": "a", "plush": "a]:seat[a", "soft": "b"})
    )

    assert build_design("seat", table).terms == ("seat[a]:seat[a]", "seat[b]")
    assert build_design("poly(income, 2):alt").terms == tuple(
        f"poly(income, 2)[{degree}]:alt[{mode}]" for mode in ("car", "rail") for degree in (1, 2)
    )


QUANTITY_TEMPLATES = [
    *("R$ {},00", "kr {}", "Rs. {}", "US${}", "${} per month", "0:{:02}", "EUR{}", "Rp{}.000"),
    *("1 h {} min", "1h{:02}", "0 days 00:{:02}:00", "{} kilometres", "{} euros a month"),
    *("from £{} with a card", "Q{}.50", "ca. {} min", "{} zł / km"),
]


@pytest.mark.parametrize("template", QUANTITY_TEMPLATES)
def test_fit_transform_rejects_quantities_stored_as_text(template):
    table = make_mode_table(**{"trip cost": (5 * TABLE["stops"] + 5).map(template.format)})

    with pytest.raises(ValueError, match=r"'trip cost' holds text.*write C\(`trip cost`\)"):
        fit_encoder("`trip cost`", table)
    assert len(build_design("C(`trip cost`)", table).terms) == 2


@pytest.mark.parametrize(
    "levels",
    [
        ["store 1", "store 2", "store 12"],
        ["RS3", "RS4", "RS6"],
        ["A1", "A2", "R3"],
        ["18-24", "25-34", "35+"],
        ["under $25k", "$25k to $75k", "$75k or more"],
        ["1 - agree", "2 - neutral", "3 - disagree"],
        ["1st class", "2nd class", "3rd class"],
        ["8:30 AM", "1:00 PM", "6:15 PM"],
    ],
)
def test_fit_transform_accepts_levels_that_contain_digits(levels):
    column = TABLE["stops"].map(levels.__getitem__)
    expected = pd.get_dummies(column, drop_first=True, dtype=float)

    assert_allclose(get_dense_rows(build_design("level", make_mode_table(level=column))), expected)


@pytest.mark.parametrize(
    "column", ["utility", "utility_bill", "the utility bill", "Al's a utility"]
)
def test_person_formula_errors_preserve_column_names(column):
    with pytest.raises(ValueError, match=f"Unknown column {column!r} in the formula"):
        cz.LatentClass("cost", 2, membership=f"`{column}`").check(read_commutes())
