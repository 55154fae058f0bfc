"""The catalog kernel and its fallback, compared with NumPy and finite differences."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import logsumexp, softmax

import choicezoo as cz
from choicezoo.likelihood.catalog.factored import FactoredLikelihood, FactoredParameters
from choicezoo.likelihood.catalog.kernel import compute_catalog_gradient
from choicezoo.likelihood.catalog.ops import FactoredLogLikelihoodOp, make_data_inputs
from tests.support.numpy_likelihoods import compute_group_utility
from tests.support.shared_deviations import compute_picks_loglik, simulate_picks

ITEM_COUNT = 23
TERM_COUNT = 5


class CatalogCase:
    """Random parameters on picks with missing responses and three group terms."""

    def __init__(self, taste_count, person_count, temperature=0.25, max_utility=None):
        rng = np.random.default_rng(taste_count)
        self.temperature = temperature
        self.picks = simulate_picks(person_count, ITEM_COUNT, TERM_COUNT, taste_count, 0, 0.2)
        frame = self.picks.to_frame().assign(brand=lambda rows: rows["item"] % 3)
        self.items = frame.groupby("item", as_index=False).first()
        model = cz.MultiTaste(f"{self.picks.utility} + (1 + x1 | brand)", taste_count, temperature)
        problem = model._create_problem(self.picks.to_data(frame), for_estimation=False)
        self.factored = FactoredLikelihood.from_likelihood(problem.likelihood, temperature)
        self.labels = problem.coords["group_level"]
        self.subsets = problem.likelihood.subset_membership > 0

        coef = self.picks.params["coef"]
        if max_utility:
            coef = coef * max_utility / abs(coef @ self.picks.x.T).max()
        self.parameters = FactoredParameters(
            coef,
            rng.normal(0, 0.5, (person_count, TERM_COUNT)),
            rng.normal(0, 0.5, (person_count, taste_count)),
            np.log(rng.dirichlet(np.ones(len(self.subsets)), person_count)),
            np.concatenate([[temperature], np.ones(3), rng.normal(size=len(self.labels))]),
        )

    def compute_log_joint(self, parameters):
        """Return the reference log joint density (person, subset)."""
        effects = dict(zip(self.labels, parameters.structural_parameters[4:], strict=True))
        coef = parameters.taste_coef + parameters.person_coef[:, None]
        utility = coef @ self.picks.x.T + parameters.person_intercept[..., None]
        utility += compute_group_utility(self.items, effects)
        return compute_picks_loglik(
            utility, self.picks.responses, self.subsets, parameters.log_weight, self.temperature
        )

    @property
    def uses_catalog_kernel(self):
        subset_pairs = self.factored.likelihood.packed.subset_pairs
        loglik, *_ = compute_catalog_gradient(
            *self.parameters, subset_pairs, *self.factored.catalog
        )
        return len(loglik) > 0

    def assert_is_gradient(self, gradients):
        rng = np.random.default_rng(0)
        for name, gradient in zip(FactoredParameters._fields, gradients, strict=True):
            value = getattr(self.parameters, name)
            direction = rng.normal(size=value.shape)
            if name == "structural_parameters":
                direction[0] = 0  # the temperature is a constant
            forward, backward = (
                logsumexp(self.compute_log_joint(self.parameters._replace(**{name: x})), axis=1)
                for x in (value + 1e-6 * direction, value - 1e-6 * direction)
            )
            expected = (forward - backward).sum() / 2e-6
            assert np.vdot(gradient, direction) == pytest.approx(expected, 1e-5, 1e-5), name


@pytest.mark.parametrize(
    ("arguments", "uses_catalog_kernel"),
    [
        ((1, 16), True),
        ((1, 7, 0.5), True),
        ((2, 17), True),
        ((3, 35), True),
        ((4, 6), True),
        ((3, 18, 0.25, 130), True),
        ((1, 18, 0.25, 700), False),
        ((3, 18, 0.25, 700), False),
        ((3, 18, 0.6), False),
    ],
    ids=str,
)
def test_value_and_gradient_match_numpy(arguments, uses_catalog_kernel):
    case = CatalogCase(*arguments)
    log_joint = case.compute_log_joint(case.parameters)

    loglik, *gradients = case.factored.compute_gradient(case.parameters)

    assert case.uses_catalog_kernel == uses_catalog_kernel
    np.testing.assert_allclose(loglik, logsumexp(log_joint, axis=1), rtol=1e-10)
    np.testing.assert_allclose(gradients[3], softmax(log_joint, axis=1), atol=1e-9)
    case.assert_is_gradient(gradients)


def test_compiled_op_matches_numpy_with_and_without_fallback():
    cases = [CatalogCase(3, 18), CatalogCase(3, 18, max_utility=700)]
    inputs = [pt.tensor(shape=value.shape) for value in cases[0].parameters]
    loglik, *_ = FactoredLogLikelihoodOp()(*inputs, *make_data_inputs(cases[0].factored))
    function = pytensor.function(inputs, [loglik, *pytensor.grad(loglik, inputs)], mode="NUMBA")

    for case in cases:
        actual, *gradients = function(*case.parameters)

        expected = logsumexp(case.compute_log_joint(case.parameters), axis=1).sum()
        assert actual == pytest.approx(expected, rel=1e-10)
        case.assert_is_gradient(gradients)


@pytest.mark.parametrize("change", ["repeat", "weight"])
def test_repeated_and_weighted_responses_use_general_kernel(change):
    picks = simulate_picks(6, ITEM_COUNT, 2, 2, seed=0)
    if change == "repeat":  # without item effects, equal attributes make one item
        picks.x[1] = picks.x[0]
    problem = cz.MultiTaste("x1", 2, deviations="shared")._create_problem(picks.to_data())
    weight = np.full(picks.responses.size, 2.0 if change == "weight" else 1.0)
    likelihood = problem.likelihood.with_design(problem.design.with_weights(weight))
    coef = picks.params["coef"]
    log_weight = np.log([[0.2, 0.3, 0.5]])
    parameters = FactoredParameters(coef, *np.zeros((2, 6, 2)), log_weight, np.array([0.25]))

    actual = FactoredLikelihood.from_likelihood(likelihood, 0.25).compute_gradient(parameters)

    subsets = likelihood.subset_membership > 0
    loglik = weight[0] * compute_picks_loglik(coef @ picks.x.T, picks.responses, subsets, 0)
    np.testing.assert_allclose(actual.loglik, logsumexp(loglik + log_weight, axis=1))
