"""Selection of the number of tastes or segments by holdout score and by LOO."""

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from tests.support.component_results import (
    get_holdout_selection,
    get_loo_selection,
    get_multi_taste_fit,
    simulate_three_segments,
    uses_cached_posterior,
)
from tests.support.model_cases import UTILITY
from tests.support.short_fits import call_without_convergence_warnings


def test_choose_count_recommends_true_segment_count():
    selection = get_holdout_selection()

    assert selection.recommended == selection.model.segments == 3
    assert list(selection.table["status"]) == ["ok", "ok", "ok", "surplus"]
    assert "Use segments=3." in repr(selection)
    assert "segments=4: Segment" in repr(selection)


def test_choose_count_scores_match_predictions():
    selection = get_holdout_selection()
    _, test = simulate_three_segments().split(random_seed=0)

    loglik_by_count = {}
    for segment_count, result in selection.results.items():
        chosen_rows = result.predict(test).query("choice == 1")
        task_loglik = np.log(chosen_rows["probability"])
        loglik_by_count[segment_count] = task_loglik.groupby(chosen_rows["person"]).sum()
        assert selection.table.loc[segment_count, "accuracy"] == result.score(test)["accuracy"]

    person_loglik = pd.DataFrame(loglik_by_count)
    differences = person_loglik.sub(person_loglik[person_loglik.sum().idxmax()], axis=0)
    standard_errors = differences.std(ddof=1) * np.sqrt(len(differences))
    expected = [person_loglik.sum(), differences.sum(), standard_errors]
    actual = selection.table[["loglik", "difference", "se"]].T
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_choose_count_recommends_true_taste_count():
    """A fourth taste is detected as redundant in most small studies, but not in all."""
    is_detected = []
    for seed in range(5):
        study = cz.datasets.multi_taste_study(persons=40, shown=200, attributes=6, random_seed=seed)
        model = cz.MultiTaste(study.utility, tastes=1)

        selection = cz.choose_count(model, study.data, (2, 3, 4), random_seed=seed, starts=4)

        assert selection.recommended == 3
        assert selection.table.loc[3, "surplus"] == 0
        is_detected.append(selection.table.loc[4, "surplus"] > 0)

    assert sum(is_detected) >= 3
    assert len(selection.results[3].data.table) == pytest.approx(0.8 * 40 * 200, abs=40)


def test_choose_count_recommends_smallest_count_within_error():
    """On the training data, a redundant segment raises the score by less than its error."""
    data = simulate_three_segments()
    model = cz.LatentClass(UTILITY, segments=1)

    selection = call_without_convergence_warnings(
        cz.choose_count, model, data, (2, 3, 4), test=data, random_seed=0, starts=6
    )

    assert (selection.best, selection.recommended) == (4, 3)
    assert "smallest count within error" in selection.verdict


@pytest.mark.slow
@uses_cached_posterior
def test_choose_count_by_loo_matches_compare():
    selection = get_loo_selection()
    fits = {str(taste_count): fit for taste_count, fit in selection.results.items()}

    expected = cz.compare(fits).sort_index()[["elpd", "elpd_diff", "dse"]].astype(float)
    actual = selection.table[["elpd", "difference", "se"]]

    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert selection.recommended == 3
    assert "more may be better" in selection.verdict
    assert any("effective sample size" in note for note in selection.notes[3])  # short chains
    assert list(get_multi_taste_fit().redundant_components) == []


def test_choose_count_continues_after_failed_count():
    data = simulate_three_segments()
    model = cz.LatentClass(UTILITY, segments=1)

    with pytest.warns(UserWarning, match="segments=99: Failed.*from 1 to"):
        selection = cz.choose_count(model, data, [99, 2, 1], random_seed=0, starts=4)

    assert list(selection.results) == [1, 2]
    assert selection.recommended == 2
    assert selection.table.loc[99, "status"] == "failed"

    second_selection = cz.choose_count(model, data, [2, 3], random_seed=0, starts=4)
    assert second_selection.table.loc[2, "loglik"] == selection.table.loc[2, "loglik"]


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"model": cz.MNL(UTILITY)}, ValueError, "MNL has no tastes or segments"),
        ({"model": cz.LatentClass}, TypeError, "takes a model"),
        ({"data": pd.DataFrame()}, TypeError, "must be a ChoiceData"),
        ({"counts": 3}, ValueError, "two or more numbers"),
        ({"counts": [0, 1]}, ValueError, "integer of 1 or more"),
        ({"by": "bic"}, ValueError, "'holdout' or 'loo'"),
        ({"by": "loo", "test": 0.3}, ValueError, "uses no test data"),
        ({"test": "half"}, ValueError, "test= must be a fraction"),
        ({"test": 20}, ValueError, "between 0 and 1"),
        ({"model": cz.LatentClass("typo", 2)}, ValueError, "Unknown column 'typo'"),
    ],
)
def test_choose_count_rejects_invalid_arguments(overrides, error_type, message):
    arguments = {"model": cz.LatentClass(UTILITY, 2), "data": simulate_three_segments()}

    with pytest.raises(error_type, match=message):
        cz.choose_count(**arguments | overrides)


@pytest.mark.parametrize("taste_count", [1, 3])
def test_choose_count_recovers_count_with_item_effects(taste_count):
    rng = np.random.default_rng(0)
    catalog = pd.DataFrame(rng.random((100, 6)) < 0.3).add_prefix("x").assign(item=range(100))
    table = pd.DataFrame(np.ndindex(120, 100), columns=["person", "item"])
    tasks = cz.ChoiceData.from_picks(
        table, person="person", item="item", items=catalog, observed=False
    )
    model = cz.MultiTaste("columns('x*') + (1 | item)", tastes=taste_count)
    coef = np.insert(2.5 * np.eye(3).repeat(2, axis=1), 0, -3, axis=1)[:taste_count]
    params = {"coef": coef, "coef_sd": [0.7, *[0.4] * 6], "group_sd": [0.6]}
    params["membership"] = [0.45] * taste_count
    params |= {"taste_sd": 0.3} if taste_count > 1 else {}
    data = model.simulate(tasks, params, random_seed=0)

    counts = range(max(taste_count - 1, 1), taste_count + 2)
    selection = cz.choose_count(model, data, counts, random_seed=0, starts=3)

    assert selection.recommended == taste_count
    assert selection.table["surplus"].tolist() == [count > taste_count for count in counts]
