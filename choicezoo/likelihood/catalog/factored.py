"""The likelihood of coefficients that are a taste's mean plus a deviation common to all tastes.

It uses the catalog kernel where that applies, and otherwise expands the coefficients for the
general kernel. Both give the same result.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.likelihood.catalog.kernel import TEMPERATURE, compute_catalog_gradient
from choicezoo.likelihood.catalog.layout import EMPTY_CATALOG, CatalogDesign, create_catalog_design
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba.jit import jit_entry_point
from choicezoo.utils.typing import FloatArray


class FactoredParameters(NamedTuple):
    """`LikelihoodParameters` whose `coef` is given as three parts, as arrays or tensors.

    Attributes
    ----------
    taste_coef
        Shape (taste, term).
    person_coef
        Shape (person, term), which is added to each of the person's tastes.
    person_intercept
        Shape (person, taste), which is added to the intercept. It is 0 if there is no such term.
    log_weight, structural_parameters
        As in `LikelihoodParameters`.
    """

    taste_coef: Any
    person_coef: Any
    person_intercept: Any
    log_weight: Any
    structural_parameters: Any


class FactoredGradient(NamedTuple):
    """Each person's log-likelihood, and the gradient of their sum, as in `LikelihoodGradient`."""

    loglik: FloatArray
    taste_coef: FloatArray
    person_coef: FloatArray
    person_intercept: FloatArray
    posterior: FloatArray
    structural_parameters: FloatArray


@jit_entry_point
def expand_coefficients(
    taste_coef: FloatArray,
    person_coef: FloatArray,
    person_intercept: FloatArray,
    is_intercept: FloatArray,
) -> FloatArray:
    """Return the coefficients (person, taste, term). `is_intercept` (term,) is 0 or 1."""
    coef = np.empty((len(person_coef), *taste_coef.shape))
    for person, k, term in np.ndindex(coef.shape):
        deviation = person_coef[person, term] + person_intercept[person, k] * is_intercept[term]
        coef[person, k, term] = taste_coef[k, term] + deviation
    return coef


@jit_entry_point
def backpropagate_expansion(
    d_coef: FloatArray, is_intercept: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the gradients in the three parts, given that in the expanded coefficients."""
    person_count, taste_count, term_count = d_coef.shape
    d_taste_coef = np.zeros((taste_count, term_count))
    d_person_coef = np.zeros((person_count, term_count))
    d_person_intercept = np.zeros((person_count, taste_count))
    for person, k, term in np.ndindex(d_coef.shape):
        d_taste_coef[k, term] += d_coef[person, k, term]
        d_person_coef[person, term] += d_coef[person, k, term]
        d_person_intercept[person, k] += d_coef[person, k, term] * is_intercept[term]
    return d_taste_coef, d_person_coef, d_person_intercept


@dataclass(frozen=True, eq=False)
class FactoredLikelihood:
    """A panel likelihood as a function of `FactoredParameters`.

    Attributes
    ----------
    likelihood
        The general likelihood.
    catalog
        The data in the layout of the catalog kernel, which may be empty.
    is_intercept : (term,)
        1 for the intercept, and 0 for the other terms.
    """

    likelihood: Likelihood
    catalog: CatalogDesign
    is_intercept: FloatArray

    @classmethod
    def from_likelihood(cls, likelihood: Likelihood, temperature: float | None) -> Self:
        """Prepare `likelihood` for parameters that have this `temperature`."""
        design = likelihood.design
        has_kernel = likelihood.taste_count == 1 or temperature == TEMPERATURE
        catalog = create_catalog_design(design) if has_kernel else EMPTY_CATALOG
        return cls(
            likelihood, catalog, np.array([term == INTERCEPT for term in design.terms], float)
        )

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return the equivalent for `likelihood`, which has other responses to the same tasks."""
        if likelihood is self.likelihood:
            return self
        return self.from_likelihood(
            likelihood, TEMPERATURE if len(self.catalog.responses) else None
        )

    def expand_parameters(self, parameters: FactoredParameters) -> LikelihoodParameters:
        """Return the equivalent parameters of the general likelihood."""
        arrays = (np.require(x, float, ["C", "W"]) for x in (*parameters[:3], self.is_intercept))
        return LikelihoodParameters(expand_coefficients(*arrays), *parameters[3:])

    def compute_gradient(self, parameters: FactoredParameters) -> FactoredGradient:
        """Return the log-likelihood and its gradient."""
        arrays = (np.require(array, float, ["C", "W"]) for array in parameters)
        arguments: list[Any] = [*arrays, self.likelihood.packed.subset_pairs, *self.catalog]
        gradient = FactoredGradient(*compute_catalog_gradient(*arguments))
        if len(gradient.loglik):
            return gradient

        loglik, d_coef, *others = self.likelihood.compute_gradient(
            self.expand_parameters(parameters)
        )
        return FactoredGradient(
            loglik, *backpropagate_expansion(d_coef, self.is_intercept), *others
        )
