"""Cached multi-taste and latent class results, and a stub result with specified draws."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.results.result import Result
from tests.support.model_cases import UTILITY, make_choice_sets, read_data
from tests.support.short_fits import call_without_convergence_warnings

# Tests that need the posteriors of `get_loo_selection` run in one process, to share its cache.
uses_cached_posterior = pytest.mark.xdist_group("analysis")

SEGMENT_COEF = [[1, -0.7, 0.4], [-0.5, 0.8, 1.2], [-1, -1, -1]]


@cache
def get_study():
    return cz.datasets.multi_taste_study(
        persons=40, items=90, shown=60, attributes=6, random_seed=0
    )


@cache
def get_loo_selection():
    """Return the LOO comparison of 2 and 3 tastes on the study."""
    study = get_study()
    model = cz.MultiTaste(study.utility, tastes=1)
    sampler_options = {"draws": 100, "tune": 100, "chains": 2}
    options = {"by": "loo", "random_seed": 0, "progressbar": False} | sampler_options
    return call_without_convergence_warnings(cz.choose_count, model, study.data, (2, 3), **options)


def get_multi_taste_fit():
    return get_loo_selection().results[3]


@cache
def get_multi_taste_estimate():
    study = get_study()
    return cz.MultiTaste(study.utility, tastes=3).estimate(study.data, random_seed=0)


@cache
def get_latent_class_estimate():
    study = get_study()
    model = cz.LatentClass(study.utility, segments=2)
    return call_without_convergence_warnings(model.estimate, study.data, random_seed=0, starts=4)


@cache
def simulate_three_segments(shares=(0.5, 0.3, 0.2)):
    data = read_data(make_choice_sets(False, 200, 12, np.random.default_rng(0)), False)
    params = {"coef": SEGMENT_COEF, "share": shares}
    return cz.LatentClass(UTILITY, segments=3).simulate(data, params, random_seed=0)


@cache
def get_holdout_selection():
    """Return the holdout comparison of 1 to 4 segments on data with three segments."""
    train, test = simulate_three_segments().split(random_seed=0)
    model = cz.LatentClass(UTILITY, segments=1)
    return call_without_convergence_warnings(
        cz.choose_count, model, train, range(1, 5), test=test, random_seed=0, starts=6
    )


class StubMultiTasteResult(Result):
    """Result with the draws `coef` (draw, taste, term), on a small table of binary choices.

    `compute_weights` maps the (subset, taste) membership matrix to unnormalized subset weights.
    """

    _get_state = _get_moments = _summarize_variable = None  # never saved, and has no item effects

    def __init__(
        self, coef, compute_weights=None, person_count=4, conditional_draw_count=1, term_names=None
    ):
        _, taste_count, term_count = coef.shape
        term_names = term_names or [f"x{number}" for number in range(1, term_count)]
        attributes = np.vstack([np.eye(term_count - 1), np.zeros(term_count - 1)])
        items = pd.DataFrame(attributes, columns=term_names).assign(item=range(term_count))
        choices = pd.DataFrame({"person": range(person_count), "item": 0})
        data = cz.ChoiceData.from_picks(choices, person="person", item="item", items=items)
        model = cz.MultiTaste(" + ".join(f"`{name}`" for name in term_names), tastes=taste_count)
        super().__init__(model._create_problem(data))

        self.subset_membership = self._problem.likelihood.subset_membership
        if compute_weights is None:
            weights = np.ones(len(self.subset_membership))
        else:
            weights = compute_weights(self.subset_membership)
        with np.errstate(divide="ignore"):
            self.log_weight = np.atleast_2d(np.log(weights / weights.sum(axis=-1, keepdims=True)))
        self.coef = coef
        self.conditional_draw_count = conditional_draw_count

    def _get_populations(self):
        return [
            MixingDistribution(coef, self.log_weight[0], np.array([0.25])) for coef in self.coef
        ]

    def _iter_conditional_parameters(self):
        parameters = LikelihoodParameters(self.coef[:1], self.log_weight, np.array([0.25]))
        return iter([parameters] * self.conditional_draw_count)
