"""Multinomial logit model of class membership, given the person covariates.

The components are segments or subsets of tastes, and a component's score is the sum of its members'
logits. For tastes that equals independent Bernoulli memberships, conditional on having at least one
taste. `xp` is NumPy or `pytensor.tensor`.
"""

from typing import Any

import numpy as np

from choicezoo.design.design_matrix import PersonCovariates
from choicezoo.design.scaling import PRIOR_SD
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

_MAX_NEWTON_ITERATIONS = 100
_STEP_TOLERANCE = 1e-4


class MembershipModel:
    """Prior probabilities of the components for each person.

    The methods take `logits` (k, membership term), the coefficients of the standardized membership
    terms, where k is a segment or a taste.

    Attributes
    ----------
    component_indicators : (component, k), 1 where the component includes k.
    exclusive : True for segments, and False for tastes, of which a person may have several.
    regressors : (person, membership term), an intercept and the standardized covariates.
    unstandardization_matrix : (membership term, membership term), from logits to the user's units.
    has_covariates : whether there is any term besides the intercept.
    person_weight : (person,), the survey weights, or None without covariates.
    """

    def __init__(
        self, covariates: PersonCovariates, indicators: FloatArray, *, exclusive: bool
    ) -> None:
        raw_regressors = covariates.membership
        self.component_indicators = indicators
        self.exclusive = exclusive

        mean, sd = covariates.membership_moments
        self.unstandardization_matrix = np.diag(np.append(1, 1 / sd))
        self.unstandardization_matrix[0, 1:] = -mean / sd
        self.person_weight = covariates.weight if raw_regressors.shape[1] > 1 else None
        self.regressors = raw_regressors @ self.unstandardization_matrix
        self.has_covariates = raw_regressors.shape[1] > 1

    @classmethod
    def from_segments(cls, covariates: PersonCovariates, segment_count: int) -> MembershipModel:
        """Create the model for mutually exclusive segments."""
        return cls(covariates, np.eye(segment_count), exclusive=True)

    def compute_log_weights(self, logits: Any, xp: Any = np, regressors: Any = None) -> Any:
        """Return the log probabilities (person, component).

        A PyMC model passes its own data tensor as `regressors`.
        """
        component_logits = (self.component_indicators[..., None] * logits).sum(axis=1)
        regressors = self.regressors if regressors is None else regressors
        score = (regressors[:, None] * component_logits).sum(axis=-1)
        score = score - score.max(axis=1, keepdims=True)
        return score - xp.log(xp.exp(score).sum(axis=1, keepdims=True))

    def compute_gradient(self, logits: FloatArray, posterior: FloatArray) -> FloatArray:
        """Return the gradient (k, membership term) of the log-likelihood in `logits`.

        Here and in `fit_logits`, each row of `posterior` (person, component) sums to the person's
        survey weight.
        """
        expected = posterior.sum(axis=1, keepdims=True) * np.exp(self.compute_log_weights(logits))
        residual = (posterior - expected) @ self.component_indicators
        return np.asarray(
            residual.T @ np.broadcast_to(self.regressors, (len(residual), self.regressors.shape[1]))
        )

    def fit_logits(self, posterior: FloatArray) -> FloatArray:
        """Maximize sum(posterior * log weights) plus a weak log prior, by damped Newton steps."""
        logits = np.zeros((self.component_indicators.shape[1], self.regressors.shape[1]))
        regressors = np.broadcast_to(self.regressors, (len(posterior), self.regressors.shape[1]))
        person_count = len(regressors)
        outer_products = (regressors[:, :, None] * regressors[:, None]).reshape(person_count, -1)
        outer_products = outer_products * posterior.sum(axis=1, keepdims=True)
        pair_indicators = self.component_indicators[:, :, None] * self.component_indicators[:, None]
        pair_indicators = pair_indicators.reshape(len(self.component_indicators), -1)

        for _ in range(_MAX_NEWTON_ITERATIONS):
            # The information is the sum over persons of kron(Cov[indicators], outer product).
            probability = np.broadcast_to(np.exp(self.compute_log_weights(logits)), posterior.shape)
            marginal = probability @ self.component_indicators
            marginal_products = (marginal[:, :, None] * marginal[:, None]).reshape(person_count, -1)
            covariance = probability @ pair_indicators - marginal_products
            blocks = (covariance.T @ outer_products).reshape(np.repeat(logits.shape, 2))
            blocks = blocks.swapaxes(1, 2)
            precision = blocks.reshape(logits.size, -1) + np.eye(logits.size) / PRIOR_SD**2

            gradient = self.compute_gradient(logits, posterior) - logits / PRIOR_SD**2
            step = np.linalg.solve(precision, gradient.ravel())
            logits += step.reshape(logits.shape) / max(abs(step).max(), 1)
            if abs(step).max() < _STEP_TOLERANCE:
                break
        return logits

    def update_log_weights(self, posterior: FloatArray) -> FloatArray:
        """Run the M-step, and return the new log probabilities (person, component)."""
        return np.asarray(self.compute_log_weights(self.fit_logits(posterior)))

    def _average_persons(self, values: Any) -> Any:
        if self.person_weight is None:
            return values.mean(axis=0)
        return (values * (self.person_weight / self.person_weight.sum())[:, None]).sum(axis=0)

    def to_params(
        self, logits: Any, xp: Any = np, regressors: Any = None, unstandardization: Any = None
    ) -> ParameterDict:
        """Return the reported parameters.

        `share` and `membership` are averages over the fitted persons, and `membership_coef` is in
        the user's units. A PyMC model passes its own data tensors as the last two arguments.
        """
        probability = self._average_persons(
            xp.exp(self.compute_log_weights(logits, xp, regressors))
        )
        params = {"share": (probability[:, None] * self.component_indicators).sum(axis=0)}

        if self.exclusive:
            logits = logits - logits.mean(axis=0)
        else:
            regressors = self.regressors if regressors is None else regressors
            log_odds = (regressors[:, None] * logits).sum(axis=-1)
            params["membership"] = self._average_persons(1 / (1 + xp.exp(-log_odds)))

        if self.has_covariates:
            unstandardization = (
                self.unstandardization_matrix if unstandardization is None else unstandardization
            )
            params["membership_coef"] = (logits[:, None] * unstandardization).sum(axis=-1)
        return params

    def to_distribution_fields(self, params: ParameterDict) -> dict[str, FloatArray]:
        """Return the membership fields of a `MixingDistribution`, from `membership_coef`."""
        logits = np.linalg.solve(self.unstandardization_matrix, params["membership_coef"].T).T
        probability = self._average_persons(np.exp(self.compute_log_weights(logits)))
        component_coef = self.component_indicators @ params["membership_coef"]
        return {
            "log_weight": np.log(probability + TINY),
            "membership_coefficients": component_coef,
        }
