"""Transform latent normal variables to coefficients, for each mixing distribution.

Every mixing distribution is a transformed normal. Each term's family maps its latent normal to the
term's *natural* scale. In willingness-to-pay space that scale is money, and the price coefficient
then converts it to utility. `xp` is NumPy or `pytensor.tensor`. The last axis is always the term.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special
from scipy.optimize import brentq

from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

SKEWED_FAMILIES = ("lognormal", "-lognormal", "censored", "-censored")
BOUNDED_FAMILIES = ("uniform", "triangular")
MIXING_FAMILIES = ("normal", *SKEWED_FAMILIES, *BOUNDED_FAMILIES)
LOG_SCALE_UNIT = 0.4  # the change on a log scale that priors treat as one unit of utility

_NEWTON_CENSORING_WIDTH_SD = 0.3  # smooth enough for Newton's method to cross the threshold
_MAX_Z_SCORE = 20.0  # beyond it, the probability of censoring is taken to be 0 or 1
_MAX_EXPONENT = 100.0
_TINY_SD = 1e-150  # prevents division by 0


def replace_columns(array: Any, term_indices: IntArray, values: Any) -> Any:
    """Return a copy of a NumPy or PyTensor array with `array[..., term_indices] = values`."""
    if not isinstance(array, np.ndarray):
        return array[..., term_indices].set(values)
    array = array.copy()
    array[..., term_indices] = values
    return array


def _compute_normal_cdf(z: Any, xp: Any) -> Any:
    return (special if xp is np else xp).erfc(-z / np.sqrt(2)) / 2


def _compute_normal_pdf(z: Any, xp: Any) -> Any:
    return xp.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def _transform_to_bounded(family: str, z: Any, xp: Any) -> tuple[Any, Any]:
    """Return F^-1(Phi(z)) and its derivative, where F is `family` with mean 0 and variance 1."""
    if family == "uniform":
        value = np.sqrt(3) * (2 * _compute_normal_cdf(z, xp) - 1)
        return value, np.sqrt(12) * _compute_normal_pdf(z, xp)

    distance_to_bound = xp.sqrt(2 * _compute_normal_cdf(-abs(z), xp) + TINY)
    value = np.sqrt(6) * xp.sign(z) * (1 - distance_to_bound)
    return value, np.sqrt(6) * _compute_normal_pdf(z, xp) / distance_to_bound


def _compute_censored_moments(z_score: Any, xp: Any) -> tuple[Any, Any]:
    """Return E[Y] - max(z_score, 0) and SD[Y], for Y = max(Normal(z_score, 1), 0)."""
    z_score = xp.clip(z_score, -_MAX_Z_SCORE, _MAX_Z_SCORE)
    mean = z_score * _compute_normal_cdf(z_score, xp) + _compute_normal_pdf(z_score, xp)
    excess_mean = mean - xp.maximum(z_score, 0)
    variance = z_score * mean + _compute_normal_cdf(z_score, xp) - mean**2
    return excess_mean, xp.sqrt(variance)


class TransformGradient(NamedTuple):
    """Gradients (..., term) in the arguments of `CoefficientTransform.to_coefficients`."""

    normal: FloatArray
    # These are None unless a family depends directly on the population's mean or SD.
    mean: FloatArray | None = None
    sd: FloatArray | None = None


@dataclass(frozen=True, eq=False)
class CoefficientTransform:
    """Map from latent normals to coefficients in units of utility.

    Unless a method says otherwise, `mean` and `sd` are the moments of the latent normals.
    """

    families: tuple[str, ...] = ()  # by term
    price_index: int | None = None  # in willingness-to-pay space, the index of the price term
    # (offset, unit), if the inputs are rescaled as (latent normal - offset) / unit.
    rescaling: tuple[FloatArray, FloatArray] | None = None
    # Width of the softplus that smooths censoring, in standard deviations.
    censoring_width: float = 0.0

    def find_term_indices(self, *families: str) -> IntArray:
        """Return the indices of the terms that have one of these families."""
        return np.flatnonzero([family in families for family in self.families])

    def find_shiftable_terms(self, term_count: int) -> BoolArray:
        """Return whether each term's mean adds a constant to that coefficient of every person."""
        is_skewed = np.isin(np.arange(term_count), self.skewed_indices)
        return np.asarray(~is_skewed & (self.price_index is None))

    @cached_property
    def lognormal_indices(self) -> IntArray:
        return self.find_term_indices("lognormal", "-lognormal")

    @cached_property
    def censored_indices(self) -> IntArray:
        return self.find_term_indices("censored", "-censored")

    @cached_property
    def skewed_indices(self) -> IntArray:
        return self.find_term_indices(*SKEWED_FAMILIES)

    @cached_property
    def sign(self) -> FloatArray:
        """(term,): -1 for a family that is restricted to negative values, and otherwise 1."""
        return np.array([-1.0 if family.startswith("-") else 1.0 for family in self.families])

    @cached_property
    def is_identity(self) -> bool:
        """Whether the coefficients equal the latent normals."""
        return self.price_index is None and set(self.families) <= {"normal"}

    @cached_property
    def _bounded_terms(self) -> list[tuple[str, IntArray]]:
        """Each bounded family that is in use, with the indices of its terms."""
        indices_by_family = [
            (family, self.find_term_indices(family)) for family in BOUNDED_FAMILIES
        ]
        return [(family, indices) for family, indices in indices_by_family if len(indices)]

    def to_smooth_approximation(self) -> Self:
        """Return a smooth, strictly monotonic approximation, for finding the persons' modes."""
        if self.is_identity:
            return self
        families = tuple(
            "normal" if family in BOUNDED_FAMILIES else family for family in self.families
        )
        return replace(self, families=families, censoring_width=_NEWTON_CENSORING_WIDTH_SD)

    def to_natural_scale(self, normal: Any, mean: Any, sd: Any, xp: Any = np) -> Any:
        """Apply each term's family to the latent values `normal` (..., term)."""
        value = normal
        for family, indices in self._bounded_terms:
            z = (normal[..., indices] - mean[..., indices]) / (sd[..., indices] + _TINY_SD)
            bounded = (
                mean[..., indices] + sd[..., indices] * _transform_to_bounded(family, z, xp)[0]
            )
            value = replace_columns(value, indices, bounded)

        if self.rescaling is not None:
            value = self.rescaling[0] + self.rescaling[1] * value

        indices = self.censored_indices
        if len(indices):
            magnitude = xp.maximum(self.sign[indices] * value[..., indices], 0)
            if self.censoring_width:
                width = self._compute_softplus_width(sd)
                magnitude += width * np.log1p(np.exp(-abs(value[..., indices]) / width))
            value = replace_columns(value, indices, self.sign[indices] * magnitude)
        return self._exponentiate_lognormal(value, xp)

    def _compute_softplus_width(self, sd: Any) -> Any:
        """Return the smoothing width (..., censored term) on the natural scale."""
        unit = 1.0 if self.rescaling is None else self.rescaling[1][self.censored_indices]
        return self.censoring_width * unit * sd[..., self.censored_indices] + _TINY_SD

    def _exponentiate_lognormal(self, value: Any, xp: Any) -> Any:
        indices = self.lognormal_indices
        if not len(indices):
            return value
        signed = self.sign[indices] * xp.exp(xp.minimum(value[..., indices], _MAX_EXPONENT))
        return replace_columns(value, indices, signed)

    def get_utility_per_unit(self, natural: Any) -> Any:
        """Return the utility of one unit of each term's natural scale.

        In willingness-to-pay space that is minus the price coefficient, and 1 for the price itself.
        """
        if self.price_index is None:
            return 1.0
        is_monetary = 1.0 * (np.arange(len(self.families)) != self.price_index)
        return 1 - is_monetary - is_monetary * natural[..., self.price_index, None]

    def to_coefficients(self, normal: Any, mean: Any, sd: Any, xp: Any = np) -> Any:
        """Return the coefficients (..., term), in units of utility, for the latent `normal`."""
        if self.is_identity:
            return normal
        natural = self.to_natural_scale(normal, mean, sd, xp)
        return natural if self.price_index is None else natural * self.get_utility_per_unit(natural)

    def backpropagate_gradient(
        self, normal: FloatArray, mean: FloatArray, sd: FloatArray, d_coef: FloatArray
    ) -> TransformGradient:
        """Return the vector-Jacobian product of `to_coefficients` with the gradient `d_coef`."""
        if self.is_identity:
            return TransformGradient(d_coef)

        # Undo the steps of `to_coefficients` in reverse order.
        natural = self.to_natural_scale(normal, mean, sd)
        gradient = d_coef * self.get_utility_per_unit(natural) + np.zeros_like(natural)
        if self.price_index is not None:
            gradient[..., self.price_index] -= np.vecdot(
                d_coef, replace_columns(natural, np.array([self.price_index]), 0.0)
            )
        gradient[..., self.lognormal_indices] *= natural[..., self.lognormal_indices]

        d_sd = None
        indices = self.censored_indices
        if len(indices):
            magnitude = abs(natural[..., indices])
            if self.censoring_width:
                derivative = -np.expm1(-magnitude / self._compute_softplus_width(sd))
                # The softplus width is proportional to `sd`.
                latent = (
                    normal
                    if self.rescaling is None
                    else self.rescaling[0] + self.rescaling[1] * normal
                )
                d_sd = np.zeros_like(gradient)
                d_sd[..., indices] = (
                    gradient[..., indices]
                    * (natural[..., indices] - derivative * latent[..., indices])
                    / sd[..., indices]
                )
            else:
                derivative = magnitude > 0
            gradient[..., indices] *= derivative

        if self.rescaling is not None:
            gradient *= self.rescaling[1]
        if not self._bounded_terms:
            return TransformGradient(gradient, None, d_sd)

        d_mean = np.zeros_like(gradient)
        d_sd = np.zeros_like(gradient) if d_sd is None else d_sd
        for family, indices in self._bounded_terms:
            z = (normal[..., indices] - mean[..., indices]) / sd[..., indices]
            bounded, derivative = _transform_to_bounded(family, z, np)
            d_mean[..., indices] = gradient[..., indices] * (1 - derivative)
            d_sd[..., indices] = gradient[..., indices] * (bounded - z * derivative)
            gradient[..., indices] *= derivative
        return TransformGradient(gradient, d_mean, d_sd)

    def to_central_coefficients(self, mean: Any, xp: Any = np) -> Any:
        """Return the uncensored coefficients, in units of utility, at the latent mean."""
        natural = self._exponentiate_lognormal(mean, xp)
        return natural if self.price_index is None else natural * self.get_utility_per_unit(natural)

    def to_latent_mean(self, central_coef: Any, xp: Any = np) -> Any:
        """Invert `to_central_coefficients`."""
        natural = (
            central_coef
            if self.price_index is None
            else central_coef / self.get_utility_per_unit(central_coef)
        )
        if len(self.lognormal_indices):
            return replace_columns(
                natural, self.lognormal_indices, xp.log(abs(natural[..., self.lognormal_indices]))
            )
        return natural

    def compute_latent_unit(self, central_coef: Any, term_scale: Any) -> Any:
        """Return the change in each latent normal that moves utility by about one unit."""
        unit = 1 / (term_scale * abs(self.get_utility_per_unit(central_coef)))
        return (
            replace_columns(unit, self.lognormal_indices, LOG_SCALE_UNIT)
            if len(self.lognormal_indices)
            else unit
        )

    def to_natural_moments(self, mean: Any, sd: Any, xp: Any = np) -> tuple[Any, Any]:
        """Convert the latent means and standard deviations to those on the natural scale."""
        indices = self.lognormal_indices
        if len(indices):
            magnitude = xp.exp(mean[..., indices] + sd[..., indices] ** 2 / 2)
            mean = replace_columns(mean, indices, self.sign[indices] * magnitude)
            sd = replace_columns(sd, indices, magnitude * xp.sqrt(xp.expm1(sd[..., indices] ** 2)))

        indices = self.censored_indices
        if len(indices):
            signed_mean = self.sign[indices] * mean[..., indices]
            latent_sd = sd[..., indices]
            z_score = signed_mean / (latent_sd + _TINY_SD)
            excess_mean, sd_ratio = _compute_censored_moments(z_score, xp)
            magnitude = xp.maximum(signed_mean, 0) + latent_sd * excess_mean
            mean = replace_columns(mean, indices, self.sign[indices] * magnitude)
            sd = replace_columns(sd, indices, latent_sd * sd_ratio)
        return mean, sd

    def compute_mean_derivative(self, mean: Any, sd: Any, xp: Any = np) -> Any:
        """Return the derivative of each term's natural mean with respect to its latent mean."""
        derivative = xp.ones_like(mean)
        indices = self.lognormal_indices
        if len(indices):
            derivative = replace_columns(
                derivative, indices, self.to_natural_moments(mean, sd, xp)[0][..., indices]
            )

        indices = self.censored_indices
        if len(indices):
            z_score = self.sign[indices] * mean[..., indices] / (sd[..., indices] + _TINY_SD)
            uncensored_probability = _compute_normal_cdf(xp.maximum(z_score, -_MAX_Z_SCORE), xp)
            derivative = replace_columns(derivative, indices, uncensored_probability)
        return derivative

    @cached_property
    def correlation_signs(self) -> FloatArray:
        """(term, term): -1 where just one of the coefficients decreases in its latent normal."""
        directions = [-1.0 if family == "-lognormal" else 1.0 for family in self.families]
        return np.outer(directions, directions)

    def to_latent_moments(self, mean: FloatArray, sd: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Invert `to_natural_moments`. A skewed term's `mean` must have its family's sign."""
        mean = mean.copy()
        sd = sd.copy()
        for index in np.ndindex(mean.shape):
            term_index = index[-1]
            if term_index in self.lognormal_indices:
                sd[index] = np.sqrt(np.log1p((sd[index] / mean[index]) ** 2))
                mean[index] = np.log(abs(mean[index])) - sd[index] ** 2 / 2
            elif term_index in self.censored_indices and _MAX_Z_SCORE * sd[index] > 1.01 * abs(
                mean[index]
            ):
                # Solve for the z-score that gives this coefficient of variation (CV).
                target_cv = float(sd[index] / abs(mean[index]))
                z_score = -_MAX_Z_SCORE  # `to_natural_moments` gives the same CV below this
                if _compute_cv_residual(z_score, target_cv) > 0:
                    z_score = brentq(
                        _compute_cv_residual, -_MAX_Z_SCORE, _MAX_Z_SCORE, args=(target_cv,)
                    )
                sd[index] /= _compute_censored_moments(z_score, np)[1]
                mean[index] = np.sign(mean[index]) * z_score * sd[index]
        return mean, sd


def _compute_cv_residual(z_score: float, target_cv: float) -> float:
    """Return SD[Y] - target_cv * E[Y], for Y = max(Normal(z_score, 1), 0)."""
    excess_mean, sd = _compute_censored_moments(z_score, np)
    return float(sd - target_cv * (max(z_score, 0) + excess_mean))


IDENTITY_TRANSFORM = CoefficientTransform()
