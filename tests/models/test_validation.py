"""A model that is invalid for the data raises an error that states the cause and the remedy."""

import preliz as pz
import pytest

import choicezoo as cz
from tests.support.model_cases import (
    CASES,
    NESTS,
    OVERLAPPING_NESTS,
    UTILITY,
    read_data,
    simulate_table,
)

FRAME = simulate_table(CASES["mnl"], 6, 4, seed=0)
DATA = read_data(FRAME, False)
BINARY_DATA = read_data(simulate_table(CASES["mnl-picks"], 6, 20, seed=0), True)
CROSS_SECTIONAL_DATA = cz.ChoiceData.from_long(
    FRAME.query("task == 0"), choice="choice", alt="alt", task="person"
)
PERSON_WEIGHTED_DATA = read_data(FRAME.assign(weight=1 + FRAME["person"] / 4), False)
TASK_WEIGHTED_DATA = read_data(FRAME.assign(weight=1 + FRAME["task"] / 4), False)
DATA_WITHOUT_CHOICES = read_data(FRAME.drop(columns="choice"), False)


@pytest.mark.parametrize(
    ("create_model", "data", "message"),
    [
        (lambda: cz.NestedLogit(UTILITY, {"x": ["p", "zz"]}), DATA, "'zz' in nest 'x'.*'p'"),
        (lambda: cz.NestedLogit(UTILITY, NESTS), BINARY_DATA, "nothing to nest"),
        (lambda: cz.NestedLogit(UTILITY, {"x": list("pqrst")}), DATA, "every alternative"),
        (lambda: cz.NestedLogit(UTILITY, {"x": ["p", "q"], "y": ["q", "r"]}), DATA, "'q' more"),
        (lambda: cz.NestedLogit(UTILITY, {"x": ["p"]}), DATA, "an MNL"),
        (lambda: cz.NestedLogit(UTILITY, {"x": ["r", ["p", "q"]]}), DATA, "no name"),
        (lambda: cz.NestedLogit(UTILITY, {"x": ["r", {"x": ["p", "q"]}]}), DATA, "named 'x'"),
        (lambda: cz.NestedLogit(UTILITY, {"x": [*"rst", {"y": [*"pq"]}]}), DATA, "'x' holds every"),
        (lambda: cz.CrossNestedLogit(UTILITY, NESTS), DATA, "a NestedLogit"),
        (
            lambda: cz.CrossNestedLogit(UTILITY, OVERLAPPING_NESTS, allocation={"t": {"odd": 1}}),
            DATA,
            "'odd', 'even'",
        ),
        (lambda: cz.MNL(UTILITY, wtp_space="price"), DATA, "'price' in wtp_space="),
        (
            lambda: cz.MixedLogit(UTILITY, covariates="a"),
            DATA,
            r"'a' must describe the person.*\(0, 0\)",
        ),
        (
            lambda: cz.MixedLogit(UTILITY, ["a"], covariates={"b": "z"}),
            DATA,
            "'b', which is not random",
        ),
        (lambda: cz.LatentClass(UTILITY, 2, "zz"), DATA, "In membership=: Unknown column 'zz'"),
        (
            lambda: cz.LatentClass(UTILITY, 2, "z + I(2 * z)"),
            DATA,
            "membership=.*linear combination",
        ),
        (lambda: cz.LatentClass(UTILITY, 2, correlated=True), DATA, "needs random"),
        (
            lambda: cz.MixedLogit(
                UTILITY, {"a": "lognormal"}, priors={"coef": {"a": pz.Normal(1, 1)}}
            ),
            DATA,
            "normal_mean",
        ),
        (lambda: cz.LatentClass(UTILITY, 2), CROSS_SECTIONAL_DATA, "without a panel. Pass person="),
        (lambda: cz.MultiTaste(UTILITY, 2), CROSS_SECTIONAL_DATA, "without a panel"),
        (
            lambda: cz.MixedLogit(UTILITY),
            TASK_WEIGHTED_DATA,
            r"'weight'.*vary within a person.*\(0, 0\)",
        ),
        (lambda: cz.LatentClass(UTILITY, 2), TASK_WEIGHTED_DATA, "vary within a person"),
        (lambda: cz.MixedLogit(UTILITY, random=["d"]), DATA, "'d' in random="),
        (lambda: cz.MixedLogit(UTILITY, random={"a": "gamma"}), DATA, "Unknown family 'gamma'"),
        (lambda: cz.MultiTaste(UTILITY, 40), BINARY_DATA, "from 1 to 8"),
        (lambda: cz.MultiTaste(UTILITY, 2, temperature=0), BINARY_DATA, "above 0"),
        (lambda: cz.LatentClass(UTILITY, 2.5), DATA, "an integer"),
        (lambda: cz.MNL("a + person"), DATA, "person"),
        (lambda: cz.MNL(UTILITY), DATA_WITHOUT_CHOICES, "no choices"),
        (lambda: cz.MNL(UTILITY, priors={"coef_sd": pz.HalfNormal(1)}), DATA, "'coef_sd'"),
        (lambda: cz.MNL(UTILITY, priors={"coef": {"d": pz.Normal(0, 1)}}), DATA, "term 'd'"),
        (lambda: cz.MixedLogit(UTILITY, priors={"coef_sd": pz.Normal(0, 1)}), DATA, "lies in"),
        (
            lambda: cz.MNL(UTILITY, priors={"coef": pz.BetaScaled(2, 2, 0, 3)}),
            DATA,
            "no equivalent",
        ),
        (lambda: cz.MultiTaste(UTILITY, 2, priors={"coef": pz.Normal(0, 1)}), DATA, "add up to 0"),
    ],
)
def test_fit_rejects_invalid_model(create_model, data, message):
    with pytest.raises(ValueError, match=message):
        create_model().fit(data)


def test_estimate_rejects_data_frame():
    with pytest.raises(TypeError, match="from_long"):
        cz.MNL(UTILITY).estimate(FRAME)


def test_fit_rejects_draws_that_exceed_free_storage():
    with pytest.raises(ValueError, match="GB free"):
        cz.MixedLogit(UTILITY).fit(DATA, tune=10**12)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"coef": {"a": 1, "b": 1}, "share": 0.5}, "no value for the term 'c'"),
        ({"coef": [1, 2], "share": 0.5}, r"shape \(2, 3\)"),
        ({"coef": [1, 2, 3]}, "no 'share'"),
        ({"coef": [1, 2, 3], "share": 0.6}, "add up to 1"),
        ({"coeff": [1, 2, 3]}, "Did you mean 'coef'"),
    ],
)
def test_simulate_rejects_invalid_params(params, message):
    with pytest.raises(ValueError, match=message):
        cz.LatentClass(UTILITY, 2).simulate(DATA_WITHOUT_CHOICES, params)


def test_estimate_accepts_fractional_weights_for_mnl():
    """Halving all weights halves the log-likelihood and leaves the coefficients unchanged."""
    half_weight_data = read_data(FRAME.assign(weight=0.5 + FRAME["person"] / 8), False)

    expected = cz.MNL(UTILITY).estimate(PERSON_WEIGHTED_DATA)
    actual = cz.MNL(UTILITY).estimate(half_weight_data)

    assert actual.loglik == pytest.approx(expected.loglik / 2)
    expected_coef = expected.params["coef"].to_numpy()
    assert actual.params["coef"].to_numpy() == pytest.approx(expected_coef, abs=1e-5)
