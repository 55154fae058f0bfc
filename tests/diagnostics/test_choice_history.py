"""Predictive checks where a column depends on earlier choices, or persons are conditioned on."""

import preliz as pz
import pytest

import choicezoo as cz
from tests.support.panels import read_panel, simulate_panel

SEQUENCE_CHECKS = ["concentration", "switching", "spread over persons"]


def get_flagged_checks(checks):
    return set(checks[checks["flagged"]].index.unique("check"))


@pytest.mark.parametrize(("column", "coef", "alt"), [("last", 3, "brand"), ("loyalty", 5, "slot")])
def test_ppc_accepts_true_mnl_with_state_dependence(column, coef, alt):
    data = read_panel(simulate_panel(100, 24, {column: coef}), alt)

    checks = cz.MNL(f"price + {column}").estimate(data).ppc(draws=200)

    assert not get_flagged_checks(checks)
    skipped_checks = checks.loc[SEQUENCE_CHECKS]
    assert (skipped_checks["note"] == f"does not apply: earlier choices determine {column!r}").all()
    assert skipped_checks["z"].isna().all()
    assert skipped_checks["observed"].notna().all()
    assert checks.drop(SEQUENCE_CHECKS)["z"].notna().all()
    with pytest.raises(ValueError, match="None of these checks applies"):
        cz.plot.ppc(checks, "switching")


def test_ppc_flags_wrong_or_missing_history_term():
    data = read_panel(simulate_panel(100, 24, {"loyalty": 5}))

    wrong_term_checks = cz.MNL("price + last").estimate(data).ppc(along="loyalty", draws=200)
    missing_term_checks = cz.MNL("price").estimate(data).ppc(draws=200)

    assert "share along loyalty" in get_flagged_checks(wrong_term_checks)
    assert "switching" in get_flagged_checks(missing_term_checks)
    assert "note" not in missing_term_checks


def test_ppc_accepts_true_mixed_logit_with_state_dependence():
    data = read_panel(simulate_panel(150, 12, {"last": 1.5}, brand_sd=1.5))
    terms = [f"I(alt == '{brand}')" for brand in "ABC"]
    model = cz.MixedLogit(" + ".join([*terms, "price", "last"]), random=terms, correlated=True)
    estimate = model.estimate(data, draws=128, random_seed=0)

    for persons in ("new", "known"):
        checks = estimate.ppc(persons=persons, along=["price", "last"], draws=200)

        assert not get_flagged_checks(checks)
        notes = checks.loc["share along last", "note"]
        assert (notes.str.startswith("conditional on persons") == (persons == "new")).all()


def test_conditional_ppc_accepts_true_mixed_logit():
    data = read_panel(simulate_panel(400, 4, brand_sd=1.5).eval("is_a = brand == 'A'"))
    estimate = cz.MixedLogit("price + is_a", random=["is_a"]).estimate(data, random_seed=0)

    z_values = estimate.ppc(persons="known", draws=200)["z"]

    assert abs(z_values["spread over persons", "is_a"]) < 2
    assert z_values["calibration"].abs().max() < 3


def test_prior_ppc_accepts_narrow_true_prior_with_state_dependence():
    priors = {"coef": {"price": pz.Normal(-0.4, 0.03), "last": pz.Normal(3, 0.1)}}
    data = read_panel(simulate_panel(100, 24, {"last": 3}))

    checks = cz.MNL("price + last", priors=priors).prior_ppc(data, draws=200)

    assert not get_flagged_checks(checks)
