"""Non-centered parameterizations of the log weights along the axes of a lookup table.

Each curve maps a vector `z`, which has a standard normal prior, to named parameters, and those to
one log weight per bucket. `xp` is NumPy or `pytensor.tensor`.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.typing import FloatArray

_SD_PER_DOUBLING = 1.5  # prior SD of the change in log weight when the bucket edge doubles
_MAX_EDGE_RATIO = 4.0  # also the assumed ratio of an edge of 0 or infinity to its neighbor


class WeightCurve(Protocol):
    """Parameterization of the log weights along one axis."""

    @property
    def parameter_count(self) -> int:
        """The length of `z`."""
        ...

    def to_params(self, z: Any, xp: Any = np) -> ParameterDict:
        """Return the named parameters for the standard normal vector `z`."""
        ...

    def compute_log_weights(self, params: ParameterDict, xp: Any = np) -> Any:
        """Return the log weights (bucket,)."""
        ...


@dataclass(frozen=True, eq=False)
class ConstantCurve:
    """Curve without parameters, whose log weights are all 0."""

    edges: FloatArray  # (bucket,)
    parameter_count: int = 0

    def to_params(self, z: Any, xp: Any = np) -> ParameterDict:
        return {}

    def compute_log_weights(self, params: ParameterDict, xp: Any = np) -> Any:
        return xp.zeros(len(self.edges))


@dataclass(frozen=True, eq=False)
class RandomWalkCurve:
    """One free log weight per bucket, with a Gaussian random walk prior along log2(edges)."""

    edges: FloatArray  # (bucket,)
    name: str  # of the parameter
    reference_index: int = 0  # index of the bucket whose log weight is 0

    @property
    def parameter_count(self) -> int:
        return len(self.edges) - 1

    def to_params(self, z: Any, xp: Any = np) -> ParameterDict:
        """Accumulate the increments `z`, scaled to a variance proportional to the doublings."""
        with np.errstate(divide="ignore"):
            doublings = np.minimum(np.diff(np.log2(self.edges)), np.log2(_MAX_EDGE_RATIO))
        basis = (
            np.tri(self.parameter_count + 1, self.parameter_count, -1)
            * _SD_PER_DOUBLING
            * np.sqrt(doublings)
        )
        return {self.name: ((basis - basis[self.reference_index]) * z).sum(axis=1)}

    def compute_log_weights(self, params: ParameterDict, xp: Any = np) -> Any:
        return params[self.name]


@dataclass(frozen=True, eq=False)
class PowerLawCutoffCurve:
    """Power law with exponential cutoff (PLECO), with one free weight for all older lags.

    The weight is (lag + offset) ** -power * exp(-cutoff * lag). `recency_tail` is the log ratio of
    the older lags' weight to the weight of the last lag in the window.
    """

    edges: FloatArray  # (bucket,): the lags in the window, then infinity
    parameter_count: int = 4

    def to_params(self, z: Any, xp: Any = np) -> ParameterDict:
        """Solve for the power and cutoff that give the log-log slopes in `z`.

        Power, offset and cutoff are confounded along a curved ridge, so `z` holds what the data
        identify: the log-log slope up to a middle lag (`z[0]`), and its change after (`z[2]`).
        """
        last_lag = self.edges[-2]
        offset = xp.exp(z[1])
        middle_lag = np.sqrt(last_lag)

        # On each interval, decay = power * log_span + cutoff * span. Apply Cramer's rule.
        early_decay = (1 + z[0]) * np.log(middle_lag)
        late_decay = (1 + z[0] + z[2]) * np.log(middle_lag)
        early_log_span = xp.log((middle_lag + offset) / (1 + offset))
        early_span = middle_lag - 1
        late_log_span = xp.log((last_lag + offset) / (middle_lag + offset))
        late_span = last_lag - middle_lag
        determinant = early_log_span * late_span - early_span * late_log_span
        power = (early_decay * late_span - late_decay * early_span) / determinant
        cutoff = (late_decay * early_log_span - early_decay * late_log_span) / determinant
        return {
            "recency_power": power,
            "recency_offset": offset,
            "recency_cutoff": cutoff,
            "recency_tail": 2 * z[3],
        }

    def compute_log_weights(self, params: ParameterDict, xp: Any = np) -> Any:
        """Return the log weights (bucket,), relative to the first lag."""
        lag = np.minimum(self.edges, self.edges[-2])
        log_weight = -params["recency_power"] * xp.log(lag + params["recency_offset"])
        log_weight = log_weight - params["recency_cutoff"] * lag
        return log_weight - log_weight[0] + np.isinf(self.edges) * params["recency_tail"]


@dataclass(frozen=True, eq=False)
class WeightTable:
    """Table of weights exp(a[i] + b[j]), where a and b are the log weights of two curves."""

    row_curve: WeightCurve  # along the rows
    column_curve: WeightCurve  # along the columns

    @property
    def parameter_count(self) -> int:
        return self.row_curve.parameter_count + self.column_curve.parameter_count

    def to_params(self, z: Any, xp: Any = np) -> ParameterDict:
        """Return the named parameters of both curves. `z` has those of the row curve first."""
        split_index = self.row_curve.parameter_count
        return self.row_curve.to_params(z[:split_index], xp) | self.column_curve.to_params(
            z[split_index:], xp
        )

    def compute_weights(self, params: ParameterDict, xp: Any = np) -> Any:
        """Return the weights, flattened in row-major order."""
        log_weight = self.row_curve.compute_log_weights(params, xp)[
            :, None
        ] + self.column_curve.compute_log_weights(params, xp)
        return xp.exp(log_weight).ravel()

    def backpropagate_gradient(self, z: FloatArray, weight_gradient: FloatArray) -> FloatArray:
        """Convert a gradient in the weights to one in `z`.

        Complex-step differentiation, Im f(z + ih) / h, is exact to rounding error.
        """
        perturbed_points = z + 1e-30j * np.eye(len(z))
        imaginary_parts = [
            self.compute_weights(self.to_params(point)).imag @ weight_gradient
            for point in perturbed_points
        ]
        return np.array(imaginary_parts) * 1e30
