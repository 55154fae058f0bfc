"""The cross-check of tastes with item effects, on posteriors built around a point estimate."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.results.agreement import compare_contrasts, compare_effects
from choicezoo.results.cross_check import cross_check_components
from choicezoo.results.estimate import Estimate
from tests.support.taste_picks import PAPER_COEF, simulate_taste_picks

DRAW_SHAPE = (2, 100)


@cache
def get_estimates():
    """Return two estimates of one model, from different seeds."""
    picks = simulate_taste_picks(PAPER_COEF, 50, 150, 150)
    model = cz.MultiTaste(picks.utility + " + (1 | item)", 3)
    return [model.estimate(picks.data, starts=2, random_seed=seed) for seed in range(2)]


def make_posterior(estimate):
    rng = np.random.default_rng(0)
    variables = {
        name: (
            ("chain", "draw", *array.dims),
            rng.normal(array, 0.02 if name == "share" else 0.2, DRAW_SHAPE + array.shape),
        )
        for name, array in estimate.params.items()
    }
    return xr.Dataset(variables)


def get_failed_rows(posterior, **conditional_changes):
    fitted, estimate = get_estimates()
    point = fitted._point_estimate
    conditional = point.conditional_parameters._replace(**conditional_changes)
    fitted = Estimate(fitted._problem, replace(point, conditional_parameters=conditional))
    table = cross_check_components(fitted._problem, posterior, fitted, estimate).table
    return list(table.index[~table["passed"]])


def test_valid_posterior_passes():
    assert get_failed_rows(make_posterior(get_estimates()[0])) == []


def test_merged_taste_in_one_chain_fails():
    posterior = make_posterior(get_estimates()[0])
    coef = posterior["coef"].to_numpy()
    coef[0, :, :2] = coef[0, :, :2].mean(axis=1, keepdims=True)

    assert get_failed_rows(posterior) == ["contrast[1]", "contrast[2]"]


def test_mode_of_blended_tastes_fails():
    posterior = make_posterior(get_estimates()[0])
    coef = posterior["coef"].to_numpy()
    coef[:] = (coef + np.roll(coef, 1, axis=2)) / 2

    assert {"contrast[1]", "contrast[2]", "contrast[3]"} <= set(get_failed_rows(posterior))


def test_likelihood_with_wrong_scale_fails():
    """A likelihood that doubles the utilities gives a posterior of half the size."""
    posterior = make_posterior(get_estimates()[0])
    posterior = posterior.assign(posterior[["coef", "group_effect"]] / 2)

    assert get_failed_rows(posterior) == ["contrast size", "effects[1|item]"]


def test_likelihood_with_misaligned_items_fails():
    fitted = get_estimates()[0]
    posterior = make_posterior(fitted).roll(group_level=1)

    assert get_failed_rows(posterior) == ["effects[1|item]"]


def test_likelihood_with_misaligned_persons_fails():
    fitted = get_estimates()[0]
    log_weight = np.roll(fitted._point_estimate.conditional_parameters.log_weight, 1, axis=0)

    failed_rows = get_failed_rows(make_posterior(fitted), log_weight=log_weight)

    assert failed_rows == ["persons[1]", "persons[2]", "persons[3]", "predictions"]


def test_contrasts_match_correlations_over_items():
    design = get_estimates()[0]._problem.design
    rng = np.random.default_rng(0)
    coef = PAPER_COEF + rng.normal(size=PAPER_COEF.shape)
    first, second = ((c - c.mean(axis=0)) @ design.dense_matrix.T for c in (PAPER_COEF, coef))
    common_part = rng.normal(size=coef.shape[1])

    comparison = compare_contrasts(design, PAPER_COEF[None, None], coef[[1, 2, 0]] + common_part)

    assert list(comparison.order) == [2, 0, 1]
    actual = [row.agreement for row in comparison.correlations]
    assert actual == pytest.approx(np.corrcoef(first, second).diagonal(3))


def test_negligible_effects_pass():
    """The data shrink both sides to almost 0, by different factors."""
    rng = np.random.default_rng(0)
    mean = rng.normal(0, 0.01, 50)

    row = compare_effects(rng.normal(mean, 0.1, (*DRAW_SHAPE, 50)), mean / 10)

    assert row.agreement > row.limit
