"""Validate the user's PreliZ priors, look them up by label, and convert them to PyMC."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm

from choicezoo.parameters.spec import ParameterSpec, ParameterSpecs, PriorType
from choicezoo.utils.labels import make_unknown_name_error, normalize_label

type Priors = Mapping[str, Any]

_CHECKED_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_LOG_DENSITY_TOLERANCE = 1e-3


def validate_priors(priors: Priors | None, specs: ParameterSpecs) -> dict[str, Any]:
    """Validate the user's `priors`, and return a copy.

    A value is a PreliZ distribution, a dict of them by term or nest, or a hyperparameter.
    `specs` describes the variables that accept a prior.
    """
    validated_priors: dict[str, Any] = {}
    for name, prior in (priors or {}).items():
        if name not in specs:
            raise make_unknown_name_error("variable", name, specs, "priors=")

        spec = specs[name]
        if spec.prior_type is PriorType.HYPERPARAMETER:
            if isinstance(prior, np.integer | np.floating):
                prior = float(prior)
            if (
                isinstance(prior, bool)
                or not isinstance(prior, int | float)
                or not 0 < prior < np.inf
            ):
                raise ValueError(
                    f"priors[{name!r}] is {spec.hyperparameter_description}, above 0, not "
                    f"{prior!r}."
                )
        elif spec.prior_type is PriorType.DIRICHLET:
            alpha = np.asarray(getattr(prior, "alpha", np.nan))
            if _get_family(prior) != "Dirichlet" or np.ptp(alpha) != 0:
                raise ValueError(
                    f"priors[{name!r}] must be a pz.Dirichlet with equal concentrations, since "
                    f"{spec.dims[-1]}s have no labels before the fit."
                )
        elif isinstance(prior, Mapping) and spec.prior_type is PriorType.BY_LABEL:
            prior = dict(prior)
            for label, distribution in prior.items():
                _validate_distribution(distribution, spec, f"priors[{name!r}][{label!r}]")
        else:
            _validate_distribution(prior, spec, f"priors[{name!r}]")
        validated_priors[name] = prior
    return validated_priors


def _validate_distribution(prior: Any, spec: ParameterSpec, argument: str) -> None:
    """Raise unless `prior` is a scalar continuous distribution within the support of `spec`.

    `argument` identifies the prior in error messages.
    """
    if not (
        hasattr(prior, "to_pymc")
        and getattr(prior, "is_frozen", False)
        and getattr(prior, "kind", None) == "continuous"
        and all(np.ndim(value) == 0 for value in _get_parameters(prior))
    ):
        raise TypeError(
            f"{argument} must be one continuous PreliZ distribution with its parameters, such as "
            f"pz.Normal(-1, 0.5), not {prior!r}."
        )
    if any(
        _get_family(component) in ("Censored", "Hurdle") for component in _get_components(prior)
    ):
        raise ValueError(
            f"{argument}, {prior!r}, has a point mass, which NUTS cannot sample. To bound a "
            "distribution, use pz.Truncated."
        )
    _validate_conversion(prior, argument)

    lower, upper = get_prior_support(prior)
    min_value, max_value = spec.support.lower, spec.support.upper
    if lower < min_value or upper > max_value:
        raise ValueError(
            f"{argument} covers ({lower:g}, {upper:g}), but {spec.name} lies in "
            f"({min_value:g}, {max_value:g}). Choose a distribution within that range, or use "
            "pz.Truncated."
        )


def _get_family(prior: Any) -> str:
    """Return the name of the PreliZ class. Comparing names avoids the slow import of PreliZ."""
    return type(prior).__name__


def _get_components(prior: Any) -> list[Any]:
    """Return `prior`, and every distribution that it mixes or modifies."""
    inner = getattr(prior, "dist", [])
    children = inner if isinstance(inner, list | tuple) else [inner]
    return [prior, *(component for child in children for component in _get_components(child))]


def _get_parameters(prior: Any) -> list[Any]:
    """Return all the parameters of a frozen `prior`, except a mixture's weights."""
    components = [
        component for component in _get_components(prior) if _get_family(component) != "Mixture"
    ]
    return [value for component in components for value in component.params]


def _validate_conversion(prior: Any, argument: str) -> None:
    """Raise unless PyMC's version of `prior` has PreliZ's density, up to a constant."""
    lower, upper = get_prior_support(prior)
    quantiles = [np.asarray(prior.ppf(level)).item() for level in _CHECKED_QUANTILES]
    points = np.array([point for point in quantiles if lower < point < upper])
    try:
        with pm.Model(model=None):
            variable = declare_prior(prior, "trial")
        actual = pm.logp(variable, points).eval(mode="FAST_COMPILE")
    except AttributeError, NotImplementedError, TypeError:
        raise ValueError(
            f"PyMC has no equivalent of {argument}, {prior!r}. Choose another family."
        ) from None

    differences = actual - prior.logpdf(points)
    if not (abs(differences - differences[:1]) < _LOG_DENSITY_TOLERANCE).all():
        raise ValueError(
            f"PyMC's version of {argument}, {prior!r}, has another density than PreliZ's. Choose "
            "another family."
        )


def declare_prior(prior: Any, name: str, **keywords: Any) -> Any:
    """Add a variable with the PreliZ distribution `prior` to the current PyMC model."""
    return invert_laplace_scales(prior).to_pymc(name, **keywords)


def invert_laplace_scales(prior: Any) -> Any:
    """Replace `b` with `1 / b` in every `AsymmetricLaplace` of `prior`.

    It is a scale in PreliZ and a rate in PyMC, and `to_pymc` passes it unchanged.
    """
    if _get_family(prior) == "AsymmetricLaplace":
        return type(prior)(kappa=prior.kappa, mu=prior.mu, b=1 / prior.b)
    if _get_family(prior) == "Truncated":
        return type(prior)(invert_laplace_scales(prior.dist), prior.lower, prior.upper)
    if _get_family(prior) == "Mixture":
        return type(prior)(
            [invert_laplace_scales(component) for component in prior.dist], prior.weights
        )
    return prior


def get_prior_support(prior: Any) -> tuple[float, float]:
    """Return the lower and upper bounds of the PreliZ distribution `prior`."""
    lower, upper = prior.support
    return float(lower), float(upper)


def get_priors_by_index(
    priors: Priors, name: str, labels: Sequence[Any], label_type: str = "term"
) -> dict[int, Any]:
    """Return the user's priors for the variable `name`, by ascending index into `labels`.

    `label_type` says what the labels are, in error messages.
    """
    prior = priors.get(name, {})
    if not isinstance(prior, Mapping):
        return dict.fromkeys(range(len(labels)), prior)

    index_by_label = {normalize_label(label): index for index, label in enumerate(labels)}
    for label in prior:
        if normalize_label(label) not in index_by_label:
            raise make_unknown_name_error(label_type, label, labels, f"priors[{name!r}]")
    indexed_priors = [
        (index_by_label[normalize_label(label)], distribution)
        for label, distribution in prior.items()
    ]
    return dict(sorted(indexed_priors))
