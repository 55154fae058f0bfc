"""The prior of a low-rank covariance, and the sampler's parameterizations of it."""

import numpy as np
import preliz as pz
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg, stats

import choicezoo as cz
from choicezoo.estimation.point_estimate import PilotEstimate
from choicezoo.pymc_model.factor_covariance import FixedRotationTransform
from choicezoo.pymc_model.person_factors import declare_person_factor_normals
from choicezoo.utils.numerics import compute_jacobian
from tests.support.low_rank_data import compute_covariance, simulate_low_rank_picks
from tests.support.pymc_graphs import draw_point, evaluate_variables

pytestmark = pytest.mark.usefixtures("python_backend")


def test_log_density_of_the_built_model_matches_scipy():
    study = simulate_low_rank_picks(5, 30, 5, 2)
    random = {"*": "normal", "x2": "fixed"}
    priors = {"coef_sd": {"x1": pz.HalfNormal(3)}}
    utility = study.utility + " + I(1.0 * (item == 0))"  # a rare level
    model = cz.MixedLogit(utility, random, True, rank=2, priors=priors)
    pymc_model = model.build(study.data)
    point = draw_point(pymc_model, 0)
    values = evaluate_variables(pymc_model, point)

    is_random = np.arange(6) != 2
    scale = model._create_problem(study.data).design.term_scale[is_random]
    assert scale[-1] < 0.2
    scale[-1] = 0.2
    unique_sd = values["unique_sd_scale"] * values["unique_sd_standard"] / scale
    loadings = values["loading_scale"] * values["loading_standard"] / scale[:, None]
    covariance = np.diag(unique_sd**2) + loadings @ loadings.T
    sd_ratio = np.ones(5)
    sd_ratio[1] = values["coef_sd[x1]"] / np.sqrt(covariance[1, 1])
    covariance *= np.outer(sd_ratio, sd_ratio)
    actual_covariance = compute_covariance(values)
    np.testing.assert_allclose(actual_covariance[np.ix_(is_random, is_random)], covariance)
    assert not actual_covariance[2].any()

    population = stats.multivariate_normal(values["coef"][is_random], covariance)
    expected = {
        "unique_sd_scale": stats.halfnorm.logpdf(values["unique_sd_scale"]),
        "loading_scale": stats.halfnorm.logpdf(values["loading_scale"]),
        "unique_sd_standard": np.log(2) + stats.t(4).logpdf(values["unique_sd_standard"]),
        "loading_standard": stats.multivariate_t(np.zeros(2), df=4).logpdf(
            values["loading_standard"]
        ),
        "person_coef": population.logpdf(values["person_coef"]).sum(),
    }
    logps = pymc_model.logp([pymc_model[name] for name in expected], jacobian=False, sum=False)
    function = pymc_model.compile_fn(logps, inputs=pymc_model.value_vars, on_unused_input="ignore")
    for actual_logp, expected_logp in zip(function(point), expected.values(), strict=True):
        np.testing.assert_allclose(actual_logp, expected_logp)

    # An intervention on the documented variables replaces the factors.
    replaced_model = pm.do(pymc_model, {"coef_corr": np.eye(6), "coef_sd": 1.0 * is_random})
    draws = pm.draw(replaced_model["person_coef"] - replaced_model["coef"][is_random], 200, 0)
    np.testing.assert_allclose(np.cov(draws.reshape(-1, 5).T), np.eye(5), atol=0.18)  # 4 SE


@pytest.mark.parametrize("rank", [1, 3])
def test_fixed_rotation_has_the_volume_of_all_rotations(rank):
    rng = np.random.default_rng(0)
    transform = FixedRotationTransform(pt.as_tensor(stats.ortho_group.rvs(5, 1, rng)), rank)
    value = pt.dvector()
    loadings = transform.backward(value)
    function = pytensor.function([value], [loadings, transform.log_jac_det(value).sum()])
    upper_triangle = np.triu_indices(rank, 1)
    coordinate_count = 5 * rank - len(upper_triangle[0])

    def rotate_loadings(point):
        angles = np.zeros((rank, rank))
        angles[upper_triangle] = point[coordinate_count:]
        return (function(point[:coordinate_count])[0] @ linalg.expm(angles - angles.T)).ravel()

    differences = []
    for coordinates in rng.normal(size=(3, coordinate_count)):
        point = np.append(coordinates, np.zeros(len(upper_triangle[0])))
        jacobian = compute_jacobian(rotate_loadings, point, 1e-5)
        differences.append(np.linalg.slogdet(jacobian)[1] - function(coordinates)[1])
    assert np.ptp(differences) < 1e-6

    original = rng.normal(size=(5, rank))
    rotated = function(transform.forward(pt.as_tensor(original)).eval())[0]
    np.testing.assert_allclose(rotated @ rotated.T, original @ original.T)


def test_partial_whitening_keeps_the_population_distribution():
    """The sampler's target is normal and the map is affine, so their moments are exact."""
    rng = np.random.default_rng(0)
    person_count, term_count, rank, direction_count = 2, 5, 2, 3
    mean = rng.normal(size=(person_count, term_count))
    unique_sd = rng.uniform(0.2, 1, term_count)
    loadings = rng.normal(size=(term_count, rank))
    roots = rng.normal(size=(person_count, 1, direction_count, direction_count))
    pilot = PilotEstimate(
        {},
        np.eye(term_count),
        (roots @ roots.mT, rng.normal(size=(person_count, 1, direction_count))),
        projection=rng.normal(size=(term_count, direction_count)),
    )
    with pm.Model(coords={"person": range(person_count), "term": range(term_count)}) as model:
        tensors = map(pt.as_tensor, (mean, unique_sd, loadings))
        declare_person_factor_normals("normals", *tensors, ("person", "term"), pilot)
    outputs = [*model.replace_rvs_by_values([model["normals"]]), model.logp(), model.dlogp()]
    function = pytensor.function(model.value_vars, [*outputs, model.logp(jacobian=False)])

    def evaluate_output(index, position):
        return function(position.reshape(person_count, -1))[index].ravel()

    origin = np.zeros(person_count * (term_count + rank))
    precision = -compute_jacobian(lambda position: evaluate_output(2, position), origin, 1.0)
    matrix = compute_jacobian(lambda position: evaluate_output(0, position), origin, 1.0)
    mode = np.linalg.solve(precision, evaluate_output(2, origin))
    covariance = np.diag(unique_sd**2) + loadings @ loadings.T
    np.testing.assert_allclose(evaluate_output(0, mode), mean.ravel())
    np.testing.assert_allclose(
        matrix @ np.linalg.solve(precision, matrix.T),
        np.kron(np.eye(person_count), covariance),
        atol=1e-10,
    )
    # The target is normalized, so it adds nothing to the population parameters' log density.
    log_normalizer = np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    np.testing.assert_allclose(evaluate_output(1, mode), log_normalizer)

    deviations = evaluate_output(0, origin).reshape(mean.shape) - mean
    expected_logp = stats.multivariate_normal(cov=covariance).logpdf(deviations).sum()
    np.testing.assert_allclose(evaluate_output(3, origin), expected_logp)
