"""Migration from format 2 preserves the meaning that a formula had when the model was fitted."""

from hashlib import sha256
from shutil import copy

import h5py
import pytest
from numpy.testing import assert_allclose

import choicezoo as cz
from choicezoo.serialization.formula_migrations import list_formula_candidates, migrate_formulas
from tests.support.formula_data import (
    PRICE,
    TIME,
    build_design,
    make_mode_table,
    read_mode_table,
)
from tests.support.paths import SAVED_DIRECTORY


@pytest.mark.parametrize("name", ["ambiguous-utility", "ambiguous-random"])
def test_load_preserves_predictions_for_new_data_after_resaving(name, tmp_path):
    cz.load(SAVED_DIRECTORY / f"{name}-2.nc").save(tmp_path / "result.nc")
    result = cz.load(tmp_path / "result.nc")
    table = result.data.to_frame().astype({"toll": "str"})
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")

    assert_allclose(result.predict(data)["probability"], table["expected"], rtol=1e-9)


def test_load_migrates_model_arguments():
    assert cz.load(SAVED_DIRECTORY / "ambiguous-utility-2.nc").model.utility == (
        "alt + cost + time + unchecked(I(time > 30 | wifi)) + unchecked(I(wifi ^ 3)) + toll"
    )

    model = cz.load(SAVED_DIRECTORY / "ambiguous-random-2.nc").model
    assert model.random == ("alt[car]",)
    assert model.covariates == {"alt[car]": "income"}


def test_load_rejects_an_unbounded_constant(tmp_path):
    path = copy(SAVED_DIRECTORY / "ambiguous-utility-2.nc", tmp_path)
    with h5py.File(path, "r+") as file:
        attributes = file["choicezoo"].attrs
        manifest = attributes["manifest"].replace("0.01:cost", "I(cost * 9**9**9)")
        attributes["manifest"] = manifest
        attributes["sha256"] = sha256(manifest.encode()).hexdigest()

    with pytest.raises(ValueError, match="too large"):
        cz.load(path)


@pytest.mark.parametrize(
    ("utility", "expected"),
    [
        ("0 + time*price", "0 + time*price"),
        ("0 + 2:time*price - stops - 1", "0 + time + price + time:price"),
        ("columns('g_*') - time", "g_a + g_b"),
        ("price/income", "price + price:income"),
        ("(time)**2 + 1/price", "time + price"),
    ],
)
def test_migrate_formulas_rewrites_only_ambiguous_formulas(utility, expected):
    table = make_mode_table(g_a=PRICE, g_b=TIME)
    arguments = migrate_formulas({"utility": utility}, read_mode_table(table))[0]

    assert arguments == {"utility": expected}
    assert build_design(expected, table).terms


def test_migrate_formulas_preserves_the_terms_that_a_name_selected():
    data = read_mode_table(make_mode_table(**{"price[peak]": TIME, "price[night]": TIME**2}))
    arguments = {
        "utility": "alt + price + `price[peak]` + `price[night]`",
        "base": None,
        "random": {"price[night]": "uniform", "price": "lognormal", "alt": "normal"},
    }

    assert migrate_formulas(arguments, data)[0]["random"] == {
        "price": "lognormal",
        "price[peak]": "lognormal",
        "price[night]": "uniform",
        "alt": "normal",
    }


def test_load_preserves_shared_transform_states_for_new_data_after_resaving(tmp_path):
    cz.load(SAVED_DIRECTORY / "shared-state-2.nc").save(tmp_path / "result.nc")
    result = cz.load(tmp_path / "result.nc")
    assert "coef[scale(`cost ($)`)]" in result.summary().index

    table = result.data.to_frame().head(20)
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip")

    assert_allclose(result.predict(data)["probability"], table["expected"], rtol=1e-9)


def test_list_formula_candidates_centers_on_each_colliding_column():
    table = make_mode_table().assign(**{"a $": PRICE, "a %": TIME})
    candidates = list_formula_candidates(
        "center(`a $`) + I(2 * center(`a %`))", read_mode_table(table)
    )

    for candidate, mean in zip(candidates, (PRICE.mean(), TIME.mean()), strict=True):
        design = build_design(candidate, table)
        assert design.terms == ("center(`a $`)", "I(2 * center(`a %`))")
        assert_allclose(design.mean, [PRICE.mean() - mean, 2 * (TIME.mean() - mean)], atol=1e-9)


def test_migrate_formulas_warns_about_a_shared_state_in_membership():
    data = read_mode_table(make_mode_table().assign(**{"a $": PRICE, "a %": TIME}))

    with pytest.warns(UserWarning, match="does not record which"):
        migrate_formulas({"utility": "time", "membership": "scale(`a $`) + scale(`a %`)"}, data)


def test_load_accepts_integer_dates_after_saving(tmp_path):
    cz.load(SAVED_DIRECTORY / "integer-dates-2.nc").save(tmp_path / "result.nc")
    result = cz.load(tmp_path / "result.nc")
    simulated = result.simulate(random_seed=0)

    assert simulated.source.events["day"].equals(result.data.source.events["day"])
    for data in (result.data, simulated):
        table = result.predict(data.next_events(at=20240401))
        assert_allclose(table.groupby("person")["probability"].sum(), 1)
