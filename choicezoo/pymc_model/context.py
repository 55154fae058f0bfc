"""Declare population variables under user or default priors, and collect their initial values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import PRIOR_SD, compute_prior_basis
from choicezoo.estimation.point_estimate import PilotEstimate
from choicezoo.likelihood.numba.ops import Tensor, make_shared_variable
from choicezoo.pymc_model.documented_variables import declare_point_mass
from choicezoo.pymc_model.person_coefficients import PERSON_COEF_NAME, PERSON_NORMAL_NAME
from choicezoo.pymc_model.priors import (
    Priors,
    declare_prior,
    get_prior_support,
    get_priors_by_index,
)
from choicezoo.pymc_model.survey_weights import SimulatedPersons
from choicezoo.pymc_model.transforms import DiagonalAffineTransform
from choicezoo.utils.typing import FloatArray, IntArray

# An auxiliary variable, which is dropped after sampling.
PRECONDITIONED_COEF_NAME = "coef_about_pilot"
LOG_PRIOR_NAME = "log_prior"
CORRELATION_CHOLESKY_NAME = "coef_corr_root"
_RARE_LEVEL_DEGREES_OF_FREEDOM = 6.0  # of the rare levels' multivariate Student-t prior
# Initial values are jittered by up to 1 in the sampler's coordinates. That equals this many
# standard errors of the pilot estimate.
_JITTER_STANDARD_ERRORS = 2.0


@dataclass
class ModelBuildContext:
    """The state that a model class uses to declare variables inside a `pm.Model` context.

    Attributes
    ----------
    design
        The design matrix that sets the scales of the priors.
    priors
        The user's priors, by variable name.
    pilot
        The pilot estimate in `fit`, and None in `build`.
    initial_values
        The initial value of each free variable that has one, by name.
    unjittered_variables
        The names of the variables whose initial values are not jittered.
    hierarchical_variables
        The names of the variables whose prior standard deviation is another variable.
    simulated_persons
        Importance draws of the individual-level coefficients, which survey weights need.
    new_design
        The data of `choice`, if `design` only scales the priors.
    central_coef
        The result of `declare_whitened_coefficients`, once it is called.
    temperature
        That of the smooth maximum, for a model whose parameters are `FactoredParameters`.
    """

    design: DesignMatrix
    priors: Priors
    pilot: PilotEstimate | None
    initial_values: dict[str, Any] = field(default_factory=dict)
    unjittered_variables: list[str] = field(default_factory=list)
    hierarchical_variables: list[str] = field(default_factory=list)
    simulated_persons: SimulatedPersons | None = None
    new_design: DesignMatrix | None = None
    central_coef: Tensor = None
    temperature: float | None = None

    @property
    def choice_design(self) -> DesignMatrix:
        """The design matrix of the observed variable `choice`."""
        return self.design if self.new_design is None else self.new_design

    @property
    def is_public(self) -> bool:
        """Whether users get the model, so that `choice` must read the documented variables."""
        return self.pilot is None

    @property
    def laplace_approximations(self) -> tuple[FloatArray, FloatArray] | None:
        """The precision and linear term of the pilot's individual-level Laplace approximations."""
        return None if self.pilot is None else self.pilot.quadratics

    @property
    def correlation_eta(self) -> float:
        """The LKJ concentration. At 1, the prior is uniform over correlation matrices."""
        default = 1.0 if self.design.person_covariates.prior_version > 1 else 2.0
        return float(self.priors.get("coef_corr", default))

    @property
    def pilot_standard_errors(self) -> FloatArray | None:
        """The standard error of each pilot coefficient, conditional on the other coefficients."""
        pilot_coef = self.get_pilot_value("coef")
        if self.pilot is None or pilot_coef is None:
            return None

        data_precision = np.diagonal(self.pilot.information, axis1=-2, axis2=-1)
        precision = abs(data_precision) + (self.design.term_scale / PRIOR_SD) ** 2
        return precision.reshape(pilot_coef.shape) ** -0.5

    def get_pilot_value(self, name: str) -> FloatArray | None:
        """Return the pilot estimate of the population variable `name`, or None if there is none."""
        return None if self.pilot is None else self.pilot.params.get(name)

    def set_initial_value(self, variable: Tensor, value: Any) -> Tensor:
        """Record `value`, unless it is None, as the initial value, and return `variable`."""
        if value is not None:
            self.initial_values[variable.name] = np.asarray(value, float)
        return variable

    def as_data_tensor(self, array: np.ndarray) -> Tensor:
        """Wrap data as a shared variable in `fit`, and as a constant in `build`.

        With a shared variable, the compiled graph can be reused for other data. `build` needs a
        constant, since PyMC's predictive sampling treats a shared variable as data that changed.
        """
        return pt.as_tensor(array) if self.pilot is None else make_shared_variable(array)

    def declare_documented_variable(
        self, name: str, value: Tensor, dims: tuple[str, ...]
    ) -> Tensor:
        """Add a documented variable that is a function of the standardized ones."""
        if self.is_public:
            return declare_point_mass(name, value, dims)
        return pm.Deterministic(name, value, dims=dims or None)

    def record_log_priors(self) -> None:
        """Store each top-level prior's log density with the draws, for prior sensitivity checks."""
        model = pm.modelcontext(None)
        skipped_names = (
            PRECONDITIONED_COEF_NAME,
            PERSON_COEF_NAME,
            PERSON_NORMAL_NAME,
            *self.hierarchical_variables,
        )
        log_densities = {
            variable.name: pm.logp(variable, variable, warn_rvs=False)
            for variable in model.free_RVs
            if variable.name not in skipped_names
        }
        if CORRELATION_CHOLESKY_NAME in log_densities:
            # The prior is stated on the correlation matrix, and not on its Cholesky factor.
            diagonal = pt.diagonal(model[CORRELATION_CHOLESKY_NAME], axis1=-2, axis2=-1)
            log_densities[CORRELATION_CHOLESKY_NAME] = (
                2 * (self.correlation_eta - 1) * pt.log(diagonal)
            )
        if "coef_prior" in model.named_vars and "coef_standard" not in skipped_names:
            log_densities["coef_standard"] = model["coef_prior"]

        totals = pt.stack([log_density.sum() for log_density in log_densities.values()])
        pm.Deterministic(LOG_PRIOR_NAME, totals, dims=add_coordinate("prior", log_densities))

    def declare_user_prior(
        self,
        name: str,
        prior: Any,
        dims: tuple[str, ...],
        initial_value: FloatArray | None,
        standard_error: FloatArray | None = None,
    ) -> Tensor:
        """Add a variable whose prior is the user's PreliZ distribution `prior`.

        An `initial_value` outside the prior's support is replaced by the prior median. If the
        support is unbounded, `standard_error` scales the sampler's coordinate.
        """
        keywords: dict[str, Any] = {"dims": dims or None}
        lower, upper = get_prior_support(prior)
        if initial_value is not None:
            is_in_support = (lower < initial_value) & (initial_value < upper)
            initial_value = np.where(is_in_support, initial_value, prior.ppf(0.5))

        is_unbounded = np.isinf([lower, upper]).all()
        if initial_value is not None and standard_error is not None and is_unbounded:
            prior_scale = prior.ppf(0.84) - prior.ppf(0.5)  # for a normal, 1 standard deviation
            scale = np.minimum(standard_error, prior_scale)
            keywords["default_transform"] = DiagonalAffineTransform(
                initial_value, _JITTER_STANDARD_ERRORS * scale
            )
        else:
            self.unjittered_variables.append(name)
        return self.set_initial_value(declare_prior(prior, name, **keywords), initial_value)

    def declare_user_priors(
        self,
        name: str,
        labels: Sequence[Any],
        component_dims: tuple[str, ...],
        initial_values: FloatArray | None,
        standard_errors: FloatArray | None = None,
    ) -> tuple[IntArray, dict[int, Tensor]]:
        """Add a variable `name[label]` for each of `labels` that has a user prior.

        The last axis of `initial_values` and `standard_errors` follows `labels`. Return the indices
        of the other labels, which need default priors, and the new variables by index.
        """
        user_variables = {
            index: self.declare_user_prior(
                f"{name}[{labels[index]}]".replace("/", "_"),
                prior,
                component_dims,
                None if initial_values is None else initial_values[..., index],
                None if standard_errors is None else standard_errors[..., index],
            )
            for index, prior in get_priors_by_index(self.priors, name, labels).items()
        }
        default_indices = [index for index in range(len(labels)) if index not in user_variables]
        return np.array(default_indices, np.int64), user_variables

    def declare_vector(
        self,
        name: str,
        labels: Sequence[Any],
        initial_values: FloatArray | None,
        declare_default: Callable[[IntArray], Tensor],
        component_dims: tuple[str, ...] = (),
    ) -> Tensor:
        """Add variables for `labels`, and return them with shape (*component_dims, label).

        `declare_default(indices)` adds the elements that have no user prior.
        """
        default_indices, user_variables = self.declare_user_priors(
            name, labels, component_dims, initial_values
        )
        if not user_variables:
            return declare_default(default_indices)

        default_blocks = [declare_default(default_indices)] if len(default_indices) else []
        user_block = pt.stack(list(user_variables.values()), axis=-1)
        unordered = pt.concatenate([*default_blocks, user_block], axis=-1)
        return unordered[..., np.argsort([*default_indices, *user_variables])]

    def declare_whitened_coefficients(
        self,
        component_dims: tuple[str, ...] = (),
        *,
        basis: FloatArray | None = None,
        make_prior: Callable[..., Tensor] | None = None,
        declared_standardized: dict[int, Tensor] | None = None,
        declared_coef: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """Add the standardized coefficients `basis @ coef`, and return `coef` in the user's units.

        Terms with a user prior come last in the whitening, so that their prior holds exactly.

        Parameters
        ----------
        component_dims
            The leading dimensions of the result, such as ("segment",). The last one is the term.
        basis
            The standardization matrix (term, term). By default it whitens the coefficients.
        make_prior
            A function of (term_indices, shape) that returns the prior distribution of those
            standardized coefficients. By default they are independent normals.
        declared_standardized
            Standardized coefficients that the caller has already declared, by term index.
        declared_coef
            Unstandardized coefficients that the caller has already declared, by term index. By
            default, this method declares one for each term that has a user prior.
        """
        model = pm.modelcontext(None)
        pilot_coef = self.get_pilot_value("coef")
        declared_standardized = declared_standardized or {}
        if declared_coef is None:
            _, declared_coef = self.declare_user_priors(
                "coef", self.design.terms, component_dims, pilot_coef, self.pilot_standard_errors
            )

        # Order the terms: rare levels, other terms with default priors, then the declared ones.
        default_indices = np.setdiff1d(
            np.arange(len(self.design.terms)), [*declared_standardized, *declared_coef]
        )
        rare_indices = list(self.design.robust_moments.rare_level_ranges) if basis is None else []
        is_rare = np.isin(default_indices, rare_indices)
        default_indices = np.append(default_indices[is_rare], default_indices[~is_rare])
        term_order = np.array([*default_indices, *declared_standardized, *declared_coef], np.int64)

        if basis is None:
            basis = compute_prior_basis(self.design, term_order, int(is_rare.sum()))
        basis = basis.copy()
        basis[list(declared_coef)] = np.eye(len(term_order))[list(declared_coef)]
        inverse_basis = np.linalg.inv(basis)[:, term_order]

        blocks = [
            variable[..., None]
            for variable in (*declared_standardized.values(), *declared_coef.values())
        ]
        if len(default_indices):
            dims = (*component_dims, add_coordinate("direction", range(len(default_indices))))
            shape = get_dim_sizes(dims)
            prior = (make_prior or self._make_default_prior)(default_indices, shape)
            if self.pilot is None or pilot_coef is None:
                standardized = model.register_rv(prior, "coef_standard", dims=dims)
            else:
                initial_coef = pilot_coef.copy()
                for index, variable in declared_coef.items():
                    initial_coef[..., index] = self.initial_values.get(
                        variable.name, initial_coef[..., index]
                    )
                directions = inverse_basis[:, : len(default_indices)]
                information = directions.T @ self.pilot.information @ directions
                center = initial_coef @ basis[default_indices].T
                standardized = _declare_preconditioned(center, information, prior, dims)
            blocks.insert(0, standardized)
        self.central_coef = multiply_matrix_vector(
            self.as_data_tensor(inverse_basis), pt.concatenate(blocks, axis=-1)
        )
        return self.central_coef

    def _make_default_prior(self, term_indices: IntArray, shape: tuple[int, ...]) -> Tensor:
        """Return the normal prior of the standardized coefficients of `term_indices`.

        Rare levels share an estimated variance. A few of them then keep a wide prior, and many of
        them cannot add up to an excessive prior variance of the utility.
        """
        is_rare = np.isin(term_indices, list(self.design.robust_moments.rare_level_ranges))
        if not is_rare.any():
            return pm.Normal.dist(0, PRIOR_SD, shape=shape)

        alpha = _RARE_LEVEL_DEGREES_OF_FREEDOM / 2
        variance = pm.InverseGamma("rare_level_variance", alpha, alpha * PRIOR_SD**2)
        self.set_initial_value(variance, PRIOR_SD**2)
        return pm.Normal.dist(0, pt.where(is_rare, pt.sqrt(variance), PRIOR_SD), shape=shape)


def _declare_preconditioned(
    center: FloatArray, information: FloatArray, prior: Tensor, dims: tuple[str, ...]
) -> Tensor:
    """Add `coef_standard` with the distribution `prior`, as an affine function of a flat variable.

    NUTS samples the flat variable, whose elements are uncorrelated under the pilot's normal
    approximation with mean `center` and Fisher information `information`.
    """
    precision = information + np.eye(center.shape[-1]) / PRIOR_SD**2
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    scaled_eigenvectors = eigenvectors / np.sqrt(eigenvalues)[..., None, :]
    covariance_factor = _JITTER_STANDARD_ERRORS * scaled_eigenvectors @ eigenvectors.mT

    standardized = make_shared_variable(center) + multiply_matrix_vector(
        make_shared_variable(covariance_factor), pm.Flat(PRECONDITIONED_COEF_NAME, dims=dims)
    )
    pm.Potential("coef_prior", pm.logp(prior, standardized, warn_rvs=False))
    return pm.Deterministic("coef_standard", standardized, dims=dims)


def add_coordinate(name: str, labels: Iterable[Any]) -> str:
    """Add a coordinate to the current model, and return its name."""
    pm.modelcontext(None).add_coord(name, list(labels))
    return name


def get_dim_sizes(dims: Iterable[str]) -> tuple[int, ...]:
    """Return the length of each of `dims` in the current model."""
    return tuple(len(pm.modelcontext(None).coords[dim]) for dim in dims)


def multiply_matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    """Compute a batch of small matrix-vector products. This compiles faster than a BLAS call."""
    return (matrix * vector[..., None, :]).sum(axis=-1)
