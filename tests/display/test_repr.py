"""Text and HTML representations of results and models."""

import pandas as pd
import preliz as pz
import pytest

import choicezoo as cz
from tests.support.paths import SAVED_DIRECTORY


@pytest.mark.parametrize("path", sorted(SAVED_DIRECTORY.glob("*-2.nc")), ids=lambda path: path.stem)
def test_result_repr_is_short(path):
    result = cz.load(path)

    assert str(result).startswith(repr(result))
    assert len(str(result).splitlines()) < 25
    assert f"{result}" == repr(result)
    assert result.summary().index[0] in result._repr_html_()
    assert 1 < result.data._repr_html_().count("<tr") <= 13


def test_model_repr_omits_default_arguments():
    with_base = cz.LatentClass("x", 2, base="a")
    with_prior = cz.MNL("x", priors={"coef": pz.Normal(0, 1)})

    assert repr(cz.Null()) == "Null()"
    assert repr(with_base) == "LatentClass(utility='x', segments=2, base='a')"
    assert "one of 2 segments" in cz.LatentClass("x", 2)._repr_html_()
    assert repr(with_prior) == "MNL(utility='x', priors={'coef': Normal(mu=0, sigma=1)})"


def test_data_repr_uses_singular_nouns():
    table = pd.DataFrame({"listener": 1, "song": list("aba")})
    events = cz.ChoiceData.from_events(table, person="listener", item="song")
    choice_sets = cz.datasets.random_slates("ab", tasks=1, sizes=[2], random_seed=0)

    assert repr(events) == "ChoiceData(1 person, 1 repeat among 3 events, 2 alternatives)"
    assert repr(choice_sets) == "ChoiceData(1 task, 2 alternatives, no choices)"
