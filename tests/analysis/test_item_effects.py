"""Taste patterns and recommendations with item effects and shared deviations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import choicezoo as cz
from choicezoo.results.result import Result
from tests.support.synthetic_fits import get_figure_text

CATALOG = pd.DataFrame(
    {
        "dish": [10, 20, 30, 40],
        "name": ["Soup", "Cake", "Tart", "Bread"],
        "butter": [1, 1, 0, 0],
        "onion": [1, 0, 0, 0],
        "sugar": [0, 1, 1, 0],
    }
)
# Both tastes like butter equally. The terms are the intercept, butter, onion and sugar.
COEF = np.array([[-1.0, 3, 2, -1], [-1, 3, -1, 1]])
ITEM_EFFECTS = np.array([0.5, -2, 1, 0])
ITEM_SD = 1.5


class StubResult(Result):
    """Result with the draws `coef` (draw, taste, term), whose persons hold exactly one taste."""

    _get_state = _get_moments = _summarize_variable = None

    def __init__(self, coef):
        picks = pd.DataFrame({"cook": [1, 2], "dish": 40})
        data = cz.ChoiceData.from_picks(picks, person="cook", item="dish", items=CATALOG)
        model = cz.MultiTaste("butter + onion + sugar + (1 | dish)", tastes=2)
        super().__init__(model._create_problem(data))
        params = {"coef_sd": np.zeros(4), "taste_sd": 0.0, "membership": np.full(2, 1e-9)}
        params |= {"group_sd": np.array([ITEM_SD]), "group_effect": ITEM_EFFECTS}
        factory = self._problem.distribution_factory
        self.populations = [factory(params | {"coef": draw}) for draw in coef]

    def _get_populations(self):
        return self.populations

    def _iter_conditional_parameters(self):
        yield self.populations[0].transform_noise(self._problem.design.person_covariates)


def draw_coefficients(sd):
    return np.random.default_rng(0).normal(COEF, sd, (400, *COEF.shape))


def test_patterns_list_only_supported_contrasts():
    coef = draw_coefficients(0.2)

    patterns = cz.taste_patterns(StubResult(coef), titles="name")

    contrast = (coef[:, 0] - coef[:, 1]) / 2
    expected = np.vstack([contrast.mean(axis=0), *np.quantile(contrast, [0.055, 0.945], axis=0)])
    assert_allclose(patterns.contrasts().loc[1, ["contrast", "lower", "upper"]].T, expected[:, 1:])
    assert list(patterns.attributes()["term"]) == ["onion", "sugar", "sugar", "onion"]
    assert patterns.attributes(contrast=False).loc[(1, "top", 1), "term"] == "butter"

    items = patterns.items()
    assert items["title"].groupby("taste").agg(set).to_dict() == {1: {"Soup"}, 2: {"Cake", "Tart"}}
    assert items.loc[(1, 1), "lower"] == pytest.approx(np.quantile(contrast @ [1, 1, 1, 0], 0.055))
    assert "more onion; less sugar\n    items: Soup" in repr(patterns)
    assert "Soup" in get_figure_text(cz.plot.items(patterns))


def test_patterns_say_when_nothing_is_supported_or_tested():
    patterns = cz.taste_patterns(StubResult(draw_coefficients(20)), titles="name")
    assert patterns.attributes().empty
    assert patterns.items().empty
    assert "no attribute clearly distinguishes" in repr(patterns)
    assert "no item is clearly" in repr(patterns)
    assert "No contrast's interval excludes 0" in get_figure_text(cz.plot.attributes(patterns))

    patterns = cz.taste_patterns(StubResult(COEF[None]))
    assert not patterns.is_tested
    assert "none is tested" in repr(patterns)
    assert "none is tested" in get_figure_text(cz.plot.items(patterns))


@pytest.mark.parametrize("function", [cz.taste_patterns, cz.recommend])
def test_unknown_title_column_raises(function):
    with pytest.raises(ValueError, match="'title' in titles="):
        function(StubResult(COEF[None]), titles="title")


def test_recommend_adds_item_effects_and_integrates_over_new_items():
    new_item = {"dish": 50, "name": "Pie", "butter": 1, "onion": 0, "sugar": 1}
    catalog = pd.concat([CATALOG[:3], pd.DataFrame([new_item])])
    utility = np.insert(catalog[["butter", "onion", "sugar"]].to_numpy(), 0, 1, axis=1) @ COEF.T
    new_probability = [
        quad(lambda effect, mean=mean: expit(mean + effect) * norm.pdf(effect, 0, ITEM_SD), -9, 9)[
            0
        ]
        for mean in utility[3]
    ]
    probability = np.vstack([expit(utility[:3] + ITEM_EFFECTS[:3, None]), new_probability])

    table = cz.recommend(StubResult(COEF[None]), persons=1, items=catalog, titles="name")

    assert list(table.columns[:5]) == ["cook", "rank", "dish", "name", "probability"]
    table = table.set_index("name").loc[catalog["name"]]
    assert_allclose(table["probability"], probability.mean(axis=1), atol=1e-3)
    expected = probability.max(axis=1) / probability.sum(axis=1)
    assert_allclose(table["taste_probability"], expected, atol=1e-4)
    assert list(cz.recommend(StubResult(COEF[None]), 1, titles="name")["name"]) == ["Soup"] * 2
