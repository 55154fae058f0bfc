"""Result types of the point estimators."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.typing import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class PointEstimate:
    """Point estimate, with the quantities that its standard errors need."""

    method: str  # the estimator's name, for display
    params: ParameterDict
    se: ParameterDict | None  # NaN for a parameter at a bound
    loglik: float
    # Each person's coefficients and component weights, given their choices.
    conditional_parameters: LikelihoodParameters
    diagnostics: Diagnostics = ()  # diagnostics that are raised as warnings
    is_conditional: bool = False  # whether `loglik` is conditional on individual-level parameters
    trace: tuple[dict[str, float], ...] = ()  # one row per iteration
    parameter_count: int | None = None  # the number of parameters over which `loglik` was maximized
    # For each parameter, F (..., direction) with covariance F F'. By the inverse Hessian, the
    # errors along the directions are independent and standard normal.
    covariance_factor: ParameterDict | None = None
    # (person, direction): gradients of the persons' log-likelihoods.
    scores: FloatArray | None = None
    # The middle matrix (direction, direction) of the sandwich estimator, by covariance type, if
    # the estimator supplies it.
    score_products: ParameterDict | None = None
    # What group effects add to that matrix. The SDs have the last directions, and no other scores.
    effect_score_products: ParameterDict | None = None
    # Whether robust errors square the frequency weights, as in results saved before format 3.
    squared_frequencies: bool = False
    active_bounds: IntArray | None = None  # by optimized value: -1 or 1 at its lower or upper bound
    bound_diagnostics: Diagnostics = ()  # these raise no warning, since the optimizer converged


def compute_standard_errors(covariance_factor: ParameterDict) -> ParameterDict:
    """Return the standard errors: the norms of each covariance factor along its last axis."""
    return {name: np.linalg.norm(factor, axis=-1) for name, factor in covariance_factor.items()}


class GroupEffectQuadratic(NamedTuple):
    """An approximation to the log-likelihood of each group effect u, given the coefficients b.

    It is (linear_term - coupling @ b) u - precision u**2 / 2, where b is the flattened `coef`.
    """

    precision: FloatArray  # (effect,)
    linear_term: FloatArray  # (effect,)
    coupling: FloatArray | None = None  # (effect, k * term), unless it would be too large


@dataclass(frozen=True, eq=False)
class PilotEstimate:
    """Fast penalized fit from which NUTS takes its initial values and preconditioning."""

    # `coef` has the central coefficients, and `coef_sd` the latent normals' SDs.
    params: ParameterDict
    information: FloatArray  # (k, term, term), about `coef`; k is a segment or a taste
    # H and h of each person's log-likelihood h'b - b'Hb / 2, if they are informative enough.
    quadratics: tuple[FloatArray, FloatArray] | None = None
    diagnostics: Diagnostics = ()
    # B (random term, direction), if `quadratics` are in B'b and not in b itself.
    projection: FloatArray | None = field(default=None, kw_only=True)
    objective: float = 0.0  # the penalized log-likelihood, if there are `other_modes`
    other_modes: tuple[PilotEstimate, ...] = ()  # the other local optima in which chains must start
    group_quadratic: GroupEffectQuadratic | None = None  # if the utility has group terms


def combine_pilots(pilots: Sequence[PilotEstimate], diagnostics: Diagnostics) -> PilotEstimate:
    """Return the first pilot, with the remaining ones as its `other_modes`."""
    return replace(pilots[0], other_modes=tuple(pilots[1:]), diagnostics=diagnostics)
