"""Parsing and encoding of group terms."""

import numpy as np
import pytest

import choicezoo as cz
from choicezoo.design.group_noise import NEW_LEVEL_DRAW_COUNT, NewLevelNoise
from choicezoo.design.group_terms import split_group_terms
from tests.support.group_cases import make_store_table, read_store_table

TABLE = make_store_table()


def get_blocks(utility, table=TABLE):
    return cz.MNL(utility)._create_problem(read_store_table(table)).design.group_effects.blocks


@pytest.mark.parametrize(
    ("utility", "expected_fixed", "expected_terms"),
    [
        ("(1 | item)", "1", ["(1 | item)"]),
        ("(1|a) + x + (x || b)", "x", ["(1 | a)", "(x | b)"]),
        ("x + (1 | a/b) - 1", "x - 1", ["(1 | a)", "(1 | a:b)"]),
        ("I(x | y) + (x + y):z", "I(x | y) + (x + y):z", []),
        ("x + (np.log(x) + I(x | y) | `a b`)", "x", ["(np.log(x) + I(x | y) | a b)"]),
    ],
)
def test_split_group_terms(utility, expected_fixed, expected_terms):
    fixed, terms = split_group_terms(utility)
    assert " ".join(fixed.split()) == expected_fixed
    assert list(map(str, terms)) == expected_terms


@pytest.mark.parametrize(
    ("utility", "message"),
    [
        ("price:(1 | store)", "must be added to the other terms"),
        ("price + (price | C(store))", "a column after it"),
        ("price + (1 | store)", r"Let it vary by alternative, as in \(alt \| store\)"),
        ("price + (1 | stor)", "Did you mean 'store'"),
        ("price + (1 | alt) + (price | alt)", r"'1\|alt' twice"),
        ("(price | store)", r"as in 'price \+ \(price \| store\)'"),
    ],
)
def test_invalid_group_terms_show_a_fix(utility, message):
    with pytest.raises(ValueError, match=message):
        get_blocks(utility)


def test_blocks_omit_reference_levels_and_intercepts_that_cancel():
    labels = [
        block.label for block in get_blocks("price + (alt + price | store) + (1 | alt:store)")
    ]
    assert labels == ["alt[q]|store", "alt[r]|store", "price|store", "1|alt:store"]


def test_the_prior_scale_of_a_slope_follows_the_units_and_ignores_the_origin():
    (block,) = get_blocks("price + (price | store)")
    converted_table = TABLE.assign(price=100 * TABLE["price"] + 5000)
    (converted_block,) = get_blocks("price + (price | store)", converted_table)
    assert converted_block.scale == pytest.approx(100 * block.scale)


def test_new_levels_have_independent_standard_normal_draws():
    noise = NewLevelNoise([f"1|item[{index}]" for index in range(40)])
    stratified = np.array(list(map(noise.get_stratified_draw, range(NEW_LEVEL_DRAW_COUNT))))
    random = np.array(list(map(noise.draw_random, range(NEW_LEVEL_DRAW_COUNT))))
    np.testing.assert_allclose(stratified.mean(axis=0), 0, atol=1e-12)
    for draws in (stratified, random):
        second_moments = draws.T @ draws / len(draws)
        np.testing.assert_allclose(second_moments, np.eye(40), atol=5 / np.sqrt(len(draws)))
