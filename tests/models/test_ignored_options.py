"""An option that would have no effect raises an error, and `get_terms` needs no choices."""

import numpy as np
import pytest

import choicezoo as cz
from choicezoo.serialization import result_file
from tests.support.model_cases import CASES, make_choice_sets, read_data, simulate_table


def simulate_data(case):
    return case.read_data(simulate_table(case, 10, 6, seed=0))


def test_repeat_choice_rejects_base():
    with pytest.raises(ValueError, match=r"base='song' has no effect.*Omit base="):
        cz.RepeatChoice(base="song")


def test_saved_repeat_choice_with_base_loads(tmp_path, monkeypatch):
    plays = cz.datasets.listening(persons=6, events=60, songs=20, random_seed=0)
    data = cz.ChoiceData.from_events(plays, person="listener", item="song", time="minute")
    estimate = cz.RepeatChoice(window=3, time=False).estimate(data)

    # Write the file in format 3, whose releases accepted base=.
    object.__setattr__(estimate.model, "base", "song")
    record, tree = estimate._get_state()
    record |= {"notes": (), "bound_notes": ()}
    with monkeypatch.context() as patch:
        patch.setattr(result_file, "FORMAT_VERSION", 3)
        patch.setattr(estimate, "_get_state", lambda: (record, tree))
        patch.setattr(result_file, "_restore_problem", lambda *arguments: None)
        estimate.save(tmp_path / "repeat.nc")

    loaded = cz.load(tmp_path / "repeat.nc")
    assert loaded.model.base is None
    assert loaded.params.equals(estimate.params)


def test_latent_class_without_random_rejects_draws():
    case = CASES["latent"]
    with pytest.raises(ValueError, match=r"draws= has no effect.*Omit draws=, or pass random="):
        case.create_model().estimate(simulate_data(case), draws=64)


@pytest.mark.parametrize(
    ("case_name", "method", "expected_message"),
    [
        ("tastes-picks", None, r"method='imml'.*Omit draws=, or pass method='em'\."),
        ("tastes", "laplace", r"method='laplace'.*Omit draws=, or pass method='em'\."),
        ("tastes-shared", None, r"method='cccp'.*Omit draws=\."),
    ],
)
def test_multi_taste_rejects_draws_unless_method_is_em(case_name, method, expected_message):
    case = CASES[case_name]
    with pytest.raises(ValueError, match=f"draws= has no effect with {expected_message}"):
        case.create_model().estimate(simulate_data(case), method=method, draws=512)


@pytest.mark.parametrize("refit_count", [0, 5])
def test_compare_rejects_refits_with_folds(refit_count):
    with pytest.raises(ValueError, match=r"refits= applies only to LOO.*folds="):
        cz.compare({}, folds=3, refits=refit_count)


@pytest.mark.parametrize("case_name", CASES)
def test_get_terms_matches_fitted_terms(case_name):
    case = CASES[case_name]
    assert case.create_model().get_terms(simulate_data(case)) == case.terms


def test_get_terms_without_choices():
    data = read_data(make_choice_sets(False, 4, 3, np.random.default_rng(0)), False)
    expected_terms = ["alt[p]", "alt[r]", "alt[s]", "alt[t]", "a"]
    assert cz.MNL("alt + a", base="q").get_terms(data) == expected_terms
