"""Results survive a pickle round trip, both before and after their caches are populated."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import choicezoo as cz
from tests.support.paths import SAVED_DIRECTORY

pytestmark = [
    pytest.mark.xdist_group("pickling"),
    pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning"),
]

SAVED_PATHS = sorted(SAVED_DIRECTORY.glob("*-2.nc"))
ROLES = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
UTILITY = "alt + scale(time) + cost"
NESTS = {"transit": ["bus", "rail"]}


def copy_via_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def data():
    table = cz.datasets.commutes(persons=40, tasks=6, random_seed=0)
    return cz.ChoiceData.from_long(table, **ROLES)


@pytest.mark.parametrize("path", SAVED_PATHS, ids=lambda path: path.stem)
def test_pickle_preserves_loaded_result(path):
    result = cz.load(path)
    uncached_copy = copy_via_pickle(result)
    expected = result.predict(persons="new")
    expected_summary = result.summary()

    for restored in (uncached_copy, copy_via_pickle(result)):
        assert_frame_equal(restored.predict(persons="new"), expected, check_exact=True)
        assert_frame_equal(restored.summary(), expected_summary, check_exact=True)
    assert repr(copy_via_pickle(result.model)) == repr(result.model)
    assert_frame_equal(copy_via_pickle(result.data).to_frame(), result.data.to_frame())


@pytest.mark.parametrize(
    "model",
    [cz.NestedLogit(UTILITY, NESTS), cz.TreeLogit(NESTS)],
    ids=lambda model: type(model).__name__,
)
def test_pickle_preserves_estimate_after_predict(model, data):
    estimate = model.estimate(data)
    expected = estimate.predict(persons="new")

    assert_frame_equal(copy_via_pickle(estimate).predict(data, persons="new"), expected)
    assert_frame_equal(copy_via_pickle(model).estimate(copy_via_pickle(data)).predict(), expected)


def test_pickle_loads_in_subprocess(data, tmp_path):
    estimate = cz.NestedLogit(UTILITY, NESTS).estimate(data)
    expected = estimate.predict(persons="new")["probability"]
    (tmp_path / "estimate.pickle").write_bytes(pickle.dumps(estimate))
    code = (
        "import numpy, pickle; result = pickle.load(open('estimate.pickle', 'rb'));"
        "numpy.save('actual.npy', result.predict(persons='new')['probability'])"
    )

    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)

    np.testing.assert_array_equal(np.load(tmp_path / "actual.npy"), expected)


def test_pickle_preserves_fit_after_diagnostics():
    fit = cz.load(SAVED_DIRECTORY / "mixed-2.nc")
    loo = fit.loo(refits=0)
    diagnostics = fit.diagnose()

    restored = copy_via_pickle(fit)

    assert restored.loo(refits=0).elpd_i.identical(loo.elpd_i)
    assert str(copy_via_pickle(loo)) == str(loo)
    assert_frame_equal(restored.diagnose(), diagnostics)

    check = cz.CrossCheck(pd.DataFrame({"passed": [True]}), cz.load(SAVED_PATHS[1]))
    expected = check.estimate.predict(persons="new")

    assert_frame_equal(copy_via_pickle(check).estimate.predict(persons="new"), expected)


def test_pickle_preserves_postestimation_results(data):
    estimate = cz.NestedLogit("alt + time + cost", NESTS).estimate(data)
    scenario = estimate.scenario(change={"cost": lambda cost: cost + 1}, price="cost")
    uncached_copy = copy_via_pickle(scenario)
    shares = scenario.shares

    for restored in (uncached_copy, copy_via_pickle(scenario)):
        assert_frame_equal(restored.shares, shares)
        assert_frame_equal(restored.surplus, scenario.surplus)

    with pytest.warns(UserWarning, match="an end of the range"):
        demand = estimate.demand("rail", price="cost", prices=[1, 2])
    assert repr(copy_via_pickle(demand)) == repr(demand)


def test_pickle_preserves_analyses(data):
    model = cz.LatentClass("time + cost", 2)
    options = {"random_seed": 0, "starts": 2}
    count_selection = cz.choose_count(model, data, [1, 2], **options)
    true_params = {"coef": {"time": -0.08, "cost": -0.6}}

    for analysis in (
        count_selection,
        cz.taste_patterns(count_selection.results[2]),
        cz.sweep({"nested": cz.NestedLogit(UTILITY, NESTS)}, data, how="estimate"),
        cz.recovery(cz.MNL("time + cost"), data, true_params, runs=2, random_seed=0),
        cz.iia.hausman_mcfadden(data, "alt + time + cost"),
        cz.iia.learn_tree(data, "alt + time + cost"),
    ):
        expected = repr(analysis)
        assert repr(copy_via_pickle(analysis)) == expected


def test_pickle_preserves_partitioned_estimate(data, tmp_path):
    data.to_frame().to_parquet(tmp_path / "part.parquet")
    partitions = cz.Partitions.from_long(tmp_path, **ROLES)
    estimate = copy_via_pickle(partitions).estimate(cz.NestedLogit("alt + cost", NESTS))
    expected = estimate.predict(data)

    assert_frame_equal(copy_via_pickle(estimate).predict(data), expected)
    assert_frame_equal(copy_via_pickle(estimate.on(data)).predict(), expected)
