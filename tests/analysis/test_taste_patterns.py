"""Taste patterns, compared with enumeration, simulation and posterior draws."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binom

import choicezoo as cz
from tests.support.component_results import (
    StubMultiTasteResult,
    get_latent_class_estimate,
    get_multi_taste_estimate,
    get_multi_taste_fit,
    get_study,
    uses_cached_posterior,
)
from tests.support.short_fits import call_without_convergence_warnings


def make_independent_weight_function(membership):
    """Return a function that computes subset probabilities under independent memberships."""

    def compute_weights(subset_membership):
        return np.where(subset_membership > 0, membership, 1 - np.array(membership)).prod(axis=1)

    return compute_weights


def test_attributes_ranks_disjoint_top_and_bottom_terms():
    coef = np.array([[[-9, 3, -1, 2, -4, 0.5], [9, -2, 1, 5, 4, 3]]], float)

    table = cz.taste_patterns(StubMultiTasteResult(coef)).attributes(top=2)

    assert list(table.columns) == ["term", "coef", "effect"]
    assert table["term"].groupby(["taste", "side"]).agg(list).to_dict() == {
        (1, "top"): ["x1", "x3"],
        (1, "bottom"): ["x4", "x2"],
        (2, "top"): ["x3", "x4"],
        (2, "bottom"): ["x1"],
    }
    assert list(table["effect"]) == list(table["coef"]) == [3, 2, -4, -1, 5, 4, -2]


def test_effects_are_invariant_to_units():
    def compute_patterns(table):
        data = cz.ChoiceData.from_picks(table, person="person", item="item", picked="picked")
        model = cz.LatentClass("price + sale", segments=2)
        return cz.taste_patterns(model.estimate(data, random_seed=0, starts=4))

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"person": np.repeat(range(40), 40), "item": np.tile(range(40), 40)})
    table = table.assign(price=rng.normal(5, 2, 1600), sale=rng.random(1600) < 0.2)
    price_coef = np.where(table["person"] < 25, -0.5, 0.4)
    table["picked"] = rng.random(1600) < expit(price_coef * (table["price"] - 5) + table["sale"])
    rescaled_table = table.assign(price=100 * table["price"] + 7, sale=50 * table["sale"] + 1)

    patterns = compute_patterns(table)
    rescaled_patterns = compute_patterns(rescaled_table)

    effects = patterns.effects()
    rescaled_effects = rescaled_patterns.effects()
    np.testing.assert_allclose(effects["effect"], rescaled_effects["effect"], rtol=1e-3)
    np.testing.assert_allclose(effects["coef"] / rescaled_effects["coef"], [100, 50] * 2, rtol=1e-3)
    expected_steps = [2 * table["price"].std(ddof=0), 1] * 2
    np.testing.assert_allclose(effects["effect"] / effects["coef"], expected_steps)
    assert list(patterns.signs().index) == list(rescaled_patterns.signs().index) == ["price"]


def test_effects_use_within_task_sd_for_choice_sets():
    table = cz.datasets.commutes(persons=40, random_seed=0)
    table["time"] += 100 * table["trip"]
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    model = cz.LatentClass("alt + time", segments=2)
    estimate = call_without_convergence_warnings(model.estimate, data, random_seed=0)

    effects = cz.taste_patterns(estimate).effects().loc[1]

    within_task_sd = table.groupby(["person", "trip"])["time"].var(ddof=0).mean() ** 0.5
    np.testing.assert_allclose(effects["effect"] / effects["coef"], [1, 1, 2 * within_task_sd])


def test_signs_reports_probability_and_omits_uncertain_terms():
    rng = np.random.default_rng(0)
    mean = np.array([[0, 3, 1, 2, 0.01], [0, -2, -0.5, 1, -0.01]])
    coef = rng.normal(mean, 0.5, (2000, 2, 5))

    patterns = cz.taste_patterns(StubMultiTasteResult(coef))

    assert list(patterns.signs().index) == ["x1"]  # the interval of x2 contains 0
    table = patterns.signs(least=0).loc[["x1", "x2"]]
    np.testing.assert_allclose(table[["taste[1]", "taste[2]"]].T, coef.mean(axis=0)[:, 1:3])
    np.testing.assert_allclose(table["probability"], (coef.prod(axis=1) < 0).mean(axis=0)[1:3])

    smaller_effect = np.minimum(coef[:, 0, 2], -coef[:, 1, 2])
    expected = np.quantile(smaller_effect, [0.055, 0.945])
    np.testing.assert_allclose(table.loc["x2", ["lower", "upper"]], expected)
    assert list(patterns.signs(least=1).index) == ["x1"]
    assert patterns.signs(least=2.5).empty


def test_taste_patterns_counts_match_estimated_memberships():
    estimate = get_multi_taste_estimate()
    membership = estimate.persons().iloc[:, :3].to_numpy()

    patterns = cz.taste_patterns(estimate)

    np.testing.assert_allclose(patterns.holders()["persons"], membership.sum(axis=0))
    size_counts = np.bincount(membership.sum(axis=1).round().astype(int), minlength=4)[1:]
    np.testing.assert_allclose(patterns.per_person()["persons"], size_counts)

    pairs = patterns.pairs()
    pair_counts = [first @ second for first, second in combinations(membership.T, 2)]
    np.testing.assert_allclose(pairs.loc[["1 & 2", "1 & 3", "2 & 3"], "persons"], pair_counts)
    np.testing.assert_allclose(patterns.triples()["persons"], membership.prod(axis=1).sum())
    assert list(pairs) == ["persons", "independent", "difference", "chance"]

    two_taste_row = patterns.per_person().loc[2]  # each simulated person has exactly two tastes
    assert two_taste_row["difference"] > 2 * two_taste_row["chance"]


def test_taste_patterns_difference_is_zero_under_independence():
    membership = [0.5, 0.3, 0.2, 0.1]
    compute_weights = make_independent_weight_function(membership)
    result = StubMultiTasteResult(np.ones((1, 4, 2)), compute_weights, person_count=200)

    patterns = cz.taste_patterns(result)

    nonempty_probability = 1 - np.prod(1 - np.array(membership))
    expected = [
        200 * first * second / nonempty_probability for first, second in combinations(membership, 2)
    ]
    np.testing.assert_allclose(patterns.pairs()["independent"], expected)
    for table in (patterns.per_person(), patterns.pairs(), patterns.triples()):
        assert (table["difference"] == 0).all()


def test_per_person_baseline_matches_iterative_proportional_fitting():
    """The baseline is the independent distribution on non-empty subsets with the same marginals."""
    weights = np.random.default_rng(0).dirichlet(np.ones(7))
    result = StubMultiTasteResult(np.ones((1, 3, 2)), lambda _: weights, person_count=100)
    subset_membership = result.subset_membership > 0
    fitted_weights = np.ones(7) / 7
    for _, has_taste in product(range(500), subset_membership.T):
        marginal = fitted_weights[has_taste].sum()
        target = weights[has_taste].sum()
        fitted_weights *= np.where(has_taste, target / marginal, (1 - target) / (1 - marginal))
    expected = 100 * np.bincount(subset_membership.sum(axis=1), fitted_weights)[1:]

    table = cz.taste_patterns(result).per_person()

    np.testing.assert_allclose(table["independent"], expected)
    np.testing.assert_allclose(table["persons"] - expected, table["difference"])


@pytest.mark.parametrize(
    "select_subsets",
    [
        lambda subsets: subsets.sum(axis=1) == 1,
        lambda subsets: subsets.all(axis=1),
        lambda subsets: subsets[:, 2] == 0,
    ],
)
def test_pairs_difference_is_zero_at_membership_bounds(select_subsets):
    result = StubMultiTasteResult(
        np.ones((1, 3, 2)), lambda subsets: select_subsets(subsets).astype(float), person_count=90
    )

    pairs = cz.taste_patterns(result).pairs()

    assert (pairs["difference"] == 0).all()
    assert (pairs["chance"] < 0.1).all()


def test_taste_patterns_intervals_include_subset_uncertainty():
    """All draws have the same probabilities, so only the persons' subsets vary between draws."""
    membership = np.array([0.6, 0.4, 0.3])
    person_count = 400
    draw_count = 500
    compute_weights = make_independent_weight_function(membership)
    result = StubMultiTasteResult(np.ones((3, 3, 2)), compute_weights, person_count, draw_count)

    patterns = cz.taste_patterns(result)

    distribution = binom(person_count, membership / (1 - (1 - membership).prod()))
    standard_error = distribution.std() / np.sqrt(draw_count)
    table = patterns.holders()
    assert (abs(table["persons"] - distribution.mean()) < 4 * standard_error).all()
    # The standard error of these quantiles is twice that of the mean.
    for column, quantile in (("lower", 0.055), ("upper", 0.945)):
        assert (abs(table[column] - distribution.ppf(quantile)) < 4 * 2 * standard_error + 1).all()

    # Memberships are independent, so the standard deviation of `difference` equals `chance`.
    table = pd.concat([patterns.pairs(), patterns.triples()])
    difference_sd = (table["difference_upper"] - table["difference_lower"]) / (2 * 1.598)
    np.testing.assert_allclose(difference_sd, table["chance"], rtol=4 / np.sqrt(draw_count))
    assert (abs(table["difference"]) < 4 * table["chance"] / np.sqrt(draw_count) + 0.1).all()
    pd.testing.assert_frame_equal(patterns.pairs(), cz.taste_patterns(result).pairs())


@uses_cached_posterior
def test_taste_patterns_matches_posterior_draws():
    fit = get_multi_taste_fit()

    patterns = cz.taste_patterns(fit, ci_prob=0.8)

    coef = fit.idata["posterior"]["coef"].drop_sel(term="Intercept")
    expected = coef.quantile([0.1, 0.9], ("chain", "draw")).to_numpy().reshape(2, -1)
    np.testing.assert_allclose(patterns.effects()[["lower", "upper"]].T, expected)

    top_terms = patterns.attributes(2).xs("top", level="side")["term"]
    expected_term_sets = {frozenset({f"x{number}", f"x{number + 1}"}) for number in (1, 3, 5)}
    assert set(top_terms.groupby("taste").agg(frozenset)) == expected_term_sets

    membership = fit.persons().iloc[:, :3]
    standard_error = np.sqrt((membership * (1 - membership)).sum().to_numpy() / 200)
    count_error = patterns.holders()["persons"] - membership.sum().to_numpy()
    assert (abs(count_error) <= 4 * standard_error).all()
    assert patterns.per_person()["persons"].sum() == pytest.approx(40)
    assert patterns.per_person().loc[2, "difference_lower"] > 0
    assert "80% intervals" in repr(patterns)


def test_taste_patterns_of_segments_has_no_cooccurrence_tables():
    estimate = get_latent_class_estimate()

    patterns = cz.taste_patterns(estimate)

    np.testing.assert_allclose(patterns.holders()["share"], estimate.persons().iloc[:, :2].mean())
    assert patterns.attributes().index.names == ["segment", "side", "rank"]
    for get_table in (patterns.per_person, patterns.pairs, patterns.triples):
        with pytest.raises(ValueError, match="exactly one segment"):
            get_table()
    assert "pairs()" not in repr(patterns)


def test_taste_patterns_of_shared_tastes_has_no_counts():
    result = StubMultiTasteResult(np.array([[[0, 1.0], [0, -1.0]]]))
    likelihood = result._problem.likelihood
    shared_likelihood = likelihood.from_design(likelihood.design, is_panel=False, taste_count=2)
    result._problem = replace(result._problem, likelihood=shared_likelihood)

    patterns = cz.taste_patterns(result)

    assert list(patterns.signs().index) == ["x1"]
    for get_table in (patterns.holders, patterns.per_person, patterns.pairs):
        with pytest.raises(ValueError, match="every person holds every taste"):
            get_table()
    assert "taste 2: dislikes x1" in repr(patterns)


def test_taste_patterns_rejects_invalid_arguments():
    one_taste = cz.taste_patterns(StubMultiTasteResult(np.ones((1, 1, 2))))
    two_tastes = cz.taste_patterns(StubMultiTasteResult(np.ones((1, 2, 2))))
    mnl = cz.MNL("x1")
    cases = [
        (lambda: cz.taste_patterns(mnl.estimate(get_study().data)), ValueError, "MNL has no"),
        (lambda: cz.taste_patterns(mnl), TypeError, "a Fit or an Estimate"),
        (lambda: cz.taste_patterns(get_multi_taste_estimate(), ci_prob=89), ValueError, "ci_prob="),
        (one_taste.signs, ValueError, "tastes=2 or more"),
        (two_tastes.triples, ValueError, "tastes=3 or more"),
        (lambda: two_tastes.attributes(0), ValueError, "top="),
        (lambda: two_tastes.signs(-1), ValueError, "least="),
    ]

    for call, error_type, message in cases:
        with pytest.raises(error_type, match=message):
            call()
