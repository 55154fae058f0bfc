"""`predict`, `score` and `simulate` with a DataFrame in place of a `ChoiceData`."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import choicezoo as cz

ROLES = {"alt": "mode", "task": "trip", "person": "person"}
ROUTE = pd.DataFrame({"mode": ["rail", "bus"], "time": [30, 40], "cost": [3.5, 2]})


@cache
def read_commutes():
    table = cz.datasets.commutes(persons=60, random_seed=0)
    table["person"] -= 1  # 0 is also the default id in a table without a person column
    table["wifi"] = np.random.default_rng(0).integers(0, 2, len(table))
    return cz.ChoiceData.from_long(table, choice="chosen", **ROLES)


def test_predict_reads_a_table_as_scenario_does():
    estimate = cz.MNL("time + cost").estimate(read_commutes())
    expected = softmax(ROUTE[["time", "cost"]].to_numpy() @ estimate.params["coef"].to_numpy())

    predictions = estimate.predict(ROUTE)

    assert list(predictions["mode"]) == ["rail", "bus"]
    np.testing.assert_allclose(predictions["probability"], expected)


def test_predict_conditions_on_person_only_with_person_column():
    estimate = cz.LatentClass("time + cost", 2).estimate(read_commutes(), random_seed=0)

    shares = estimate.scenario(ROUTE, draws=20).shares["share"]
    np.testing.assert_allclose(estimate.predict(ROUTE)["probability"], shares[ROUTE["mode"]])

    identified_table = ROUTE.assign(person=0, trip=1)
    expected = estimate.predict(cz.ChoiceData.from_long(identified_table, choice=None, **ROLES))
    np.testing.assert_allclose(
        estimate.predict(identified_table)["probability"], expected["probability"]
    )
    assert not np.allclose(expected["probability"], shares[ROUTE["mode"]])


@pytest.mark.parametrize("method", ["score", "simulate"])
def test_score_and_simulate_reject_a_table(method):
    estimate = cz.MNL("time + cost").estimate(read_commutes())

    with pytest.raises(TypeError, match="from_long"):
        getattr(estimate, method)(ROUTE)
