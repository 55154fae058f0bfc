"""The marginal preconditioner, on a normal density whose Hessian has the shape of an arrow."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.linalg import block_diag

from choicezoo.sampling import marginal_preconditioning

PERSON_COUNT = 30
COORDINATE_COUNT = 4
POPULATION_COUNT = 5


@pytest.fixture(scope="module")
def preconditioned():
    """Return a precision matrix, its preconditioner, and the Jacobian of that."""
    rng = np.random.default_rng(0)
    size = POPULATION_COUNT + PERSON_COUNT * COORDINATE_COUNT
    order = rng.permutation(size)
    indices = np.sort(order[:POPULATION_COUNT])
    person_indices = order[POPULATION_COUNT:].reshape(PERSON_COUNT, COORDINATE_COUNT)

    # Each person has one noisy observation of a sum of their coordinates and the population's.
    observations = np.zeros((PERSON_COUNT, size))
    observations[:, indices] = rng.normal(size=(PERSON_COUNT, POPULATION_COUNT))
    directions = rng.normal(size=(PERSON_COUNT, COORDINATE_COUNT))
    directions *= 3 / np.linalg.norm(directions, axis=1, keepdims=True)
    observations[:, person_indices.ravel()] = block_diag(*directions)
    precision = np.eye(size) + observations.T @ observations

    compiled = SimpleNamespace(bind_log_density=lambda _: lambda x: (0.0, -precision @ x))
    positions = rng.normal(size=(2, size))
    hessian = marginal_preconditioning._compute_hessian(
        compiled, positions, indices, person_indices
    )
    preconditioner = marginal_preconditioning._factorize_hessian(
        hessian, indices, person_indices, positions[0]
    )
    origin = preconditioner.apply(np.zeros(size))
    jacobian = np.transpose([preconditioner.apply(column) - origin for column in np.eye(size)])
    return precision, preconditioner, jacobian


def test_preconditioner_whitens_the_density(preconditioned):
    precision, _, jacobian = preconditioned
    assert np.linalg.cond(precision) > 30
    np.testing.assert_allclose(jacobian.T @ precision @ jacobian, np.eye(len(precision)), atol=1e-4)


def test_inverse_recovers_the_position(preconditioned):
    precision, preconditioner, _ = preconditioned
    position = np.random.default_rng(1).normal(size=len(precision))
    recovered = preconditioner.apply_inverse(preconditioner.apply(position))
    np.testing.assert_allclose(recovered, position, atol=1e-10)


def test_shear_backpropagates_by_its_transpose(preconditioned):
    precision, preconditioner, _ = preconditioned
    shear = preconditioner.shear
    step, gradient = np.random.default_rng(2).normal(size=(2, len(precision)))
    image_step = shear.apply(step) - shear.apply(0 * step)
    assert shear.backpropagate(gradient) @ step == pytest.approx(gradient @ image_step, rel=1e-12)
