"""Finite differences and step halving, against analytic results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from choicezoo.utils.numerics import TINY, backtrack_step, compute_jacobian, compute_jacobians

POINT = np.array([1.0, -2.0, 0.5])


def test_tiny_keeps_log_finite_and_leaves_ordinary_values_unchanged():
    assert np.isfinite(np.log(TINY))
    assert 1e-200 + TINY == 1e-200


def test_jacobian_has_the_parameter_axis_last():
    matrix = np.arange(24.0).reshape(2, 4, 3)
    assert_allclose(compute_jacobian(lambda x: matrix @ x, POINT, 0.25), matrix)


@pytest.mark.parametrize(
    ("central", "expected_error", "expected_call_count"), [(True, 0, 6), (False, 0.25, 4)]
)
def test_jacobians_of_a_quadratic(central, expected_error, expected_call_count):
    points = []

    def evaluate(x):
        points.append(x)
        return x @ x, 2 * x

    gradient, hessian = compute_jacobians(evaluate, POINT, 0.25, central=central)
    assert_allclose(gradient, 2 * POINT + expected_error)
    assert_allclose(hessian, 2 * np.eye(3))
    assert len(points) == expected_call_count


@pytest.mark.parametrize("central", [True, False])
def test_jacobians_without_parameters_are_empty(central):
    jacobians = compute_jacobians(lambda x: (1.0, x, np.ones(4)), np.zeros(0), 0.1, central=central)
    assert [jacobian.shape for jacobian in jacobians] == [(0,), (0, 0), (4, 0)]


@pytest.mark.parametrize(
    ("min_objective", "expected_lengths"),
    [
        pytest.param(-2, [1], id="full step"),
        pytest.param(-0.5, [1, 0.5, 0.25], id="equality is rejected"),
        pytest.param(0, [1, 0.5, 0.25, 0.125], id="last trial if none is accepted"),
    ],
)
def test_backtracking_stops_at_the_first_accepted_length(min_objective, expected_lengths):
    lengths = []

    def evaluate(length):
        lengths.append(length)
        return -length, length

    result = backtrack_step(evaluate, min_objective, 4)
    assert lengths == expected_lengths
    assert result == (-lengths[-1], lengths[-1])


def test_backtracking_rejects_a_nan_objective():
    assert backtrack_step(lambda length: (np.nan if length == 1 else 1, length), 0, 4) == (1, 0.5)
