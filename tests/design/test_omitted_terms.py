"""Constant, collinear and rare columns that `columns(pattern)` matches do not stop a fit."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import choicezoo as cz
from choicezoo.estimation.separation import find_separated_tags
from tests.support.formula_data import INCOME, PRICE, TIME, build_design, make_mode_table

UTILITY = "columns('tag_*')"
ITEM_COUNT = 60


def make_tag_data(**extra_tags):
    """Return picks with two common tags, in which items 0 and 1 are never picked."""
    rng = np.random.default_rng(0)
    tags = rng.random((ITEM_COUNT, 2)) < 0.5
    catalog = pd.DataFrame({"item": range(ITEM_COUNT), "tag_a": tags[:, 0], "tag_b": tags[:, 1]})
    is_picked = rng.logistic(size=(8, ITEM_COUNT)) < tags @ [1, -1] - 1
    is_picked[:, :2] = False
    picks = pd.DataFrame(np.argwhere(is_picked), columns=["person", "item"])
    catalog = catalog.assign(**extra_tags)
    return cz.ChoiceData.from_picks(picks, person="person", item="item", items=catalog)


def test_unidentified_matches_are_omitted_and_saved_result_keeps_terms(tmp_path):
    data = make_tag_data(tag_none=0, tag_all=1, tag_copy=lambda catalog: catalog["tag_a"])
    expected = cz.MNL("tag_a + tag_b").estimate(data)

    message = r"3 of .* 'tag_none', 'tag_all' \(constant\); 'tag_copy' \(collinear with 'tag_a'\)"
    with pytest.warns(cz.IdentificationWarning, match=message):
        estimate = cz.MNL(UTILITY).estimate(data)
    estimate.save(tmp_path / "estimate.nc")
    with warnings.catch_warnings(action="error", category=cz.IdentificationWarning):
        loaded = cz.load(tmp_path / "estimate.nc")

    assert loaded.params["term"].values.tolist() == ["Intercept", "tag_a", "tag_b"]
    new_data = make_tag_data(tag_none=1, tag_all=0, tag_copy=0)
    assert_allclose(loaded.predict(new_data)["probability"], expected.predict()["probability"])


@pytest.mark.parametrize("utility", ["tag_a + tag_none", f"{UTILITY} + tag_none"])
def test_unidentified_named_term_raises(utility):
    with pytest.raises(ValueError, match="'tag_none' cannot be identified"):
        cz.MNL(utility).check(make_tag_data(tag_none=0))


def test_only_unidentified_columns_of_an_interaction_are_omitted():
    table = make_mode_table(g_price=PRICE, g_income=INCOME, g_time=TIME)
    with pytest.warns(cz.IdentificationWarning, match=r"'g_income' \(constant within every task"):
        assert build_design("columns('g_*')", table).terms == ("g_price", "g_time")

    table = make_mode_table(g_time=TIME * (table["mode"] != "car"))
    with pytest.warns(cz.IdentificationWarning, match=r"1 of .*alt\[car\]"):
        assert len(build_design("alt:columns('g_*')", table).terms) == table["mode"].nunique() - 1


def test_rare_unpicked_match_does_not_warn_of_separation():
    item = np.arange(ITEM_COUNT)
    # The difference of the last two tags marks item 1, so they are separated only jointly.
    data = make_tag_data(tag_rare=item == 0, tag_one=item == 5, tag_two=np.isin(item, [1, 5]))

    with warnings.catch_warnings(action="error"):
        cz.MixedLogit(UTILITY).check(data)
    with pytest.warns(cz.SeparationWarning, match="tag_rare"):
        cz.MixedLogit("tag_a + tag_rare").check(data)


def test_find_separated_tags_lists_only_rare_unpicked_matches():
    item = np.arange(ITEM_COUNT)
    data = make_tag_data(tag_unpicked=item == 0, tag_picked=np.isin(item, [4, 5]), other=item == 1)
    problem = cz.MNL(f"{UTILITY} + other")._create_problem(data)

    assert data.table.query("item in (4, 5)")["picked"].any()
    assert find_separated_tags(problem.encoder, problem.design) == ["tag_unpicked"]


def test_rare_match_does_not_hide_other_separation():
    data = make_tag_data(tag_rare=np.arange(ITEM_COUNT) == 0, other=np.arange(ITEM_COUNT) == 1)

    with pytest.warns(cz.SeparationWarning, match="coefficients of 'other', and"):
        cz.MNL(f"{UTILITY} + other").check(data)
