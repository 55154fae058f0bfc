"""The nested logit model, in the form that is consistent with utility maximization.

A nest's dissimilarity is its parent's dissimilarity times a ratio. The free parameters are these
ratios: one per nest, or one per depth with `shared=True`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import compute_whitening_matrix
from choicezoo.estimation.fixed_coefficients import (
    MIN_DISSIMILARITY,
    estimate_nested_logit,
    fit_nested_logit_pilot,
)
from choicezoo.estimation.partitioned_newton import PartitionedObjectiveSpec
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.nest_tree import NestMapping, NestTree, normalize_nests
from choicezoo.likelihood.nesting import NEST_DEPTH, NEST_PARENT, Nesting, Routes
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.models.base import Model
from choicezoo.parameters.nest_identification import NestJacobian
from choicezoo.parameters.nest_parameters import NestParameterization
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.parameters.spec import (
    ParameterDict,
    ParameterSpec,
    ParameterSpecs,
    PriorType,
    Support,
)
from choicezoo.problem.problem import MixingDistributionFactory
from choicezoo.pymc_model.coefficients import declare_coefficients
from choicezoo.pymc_model.context import ModelBuildContext, add_coordinate
from choicezoo.pymc_model.documented_variables import raise_if
from choicezoo.pymc_model.priors import Priors, get_prior_support, get_priors_by_index
from choicezoo.results.estimate import Estimate
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.labels import normalize_label
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray, RandomSeed

# A posterior with its mode at a bound has its mean about 1.3 standard deviations from that bound.
_BOUND_DISTANCE_THRESHOLD_SD = 1.5

# The meaning of a posterior at a bound, and its remedy.
_POSTERIOR_AT_UPPER_BOUND = (
    "its members may be no closer substitutes than other alternatives",
    "Regroup them, or widen its prior.",
)
_POSTERIOR_AT_LOWER_BOUND = (
    "its members act as one alternative",
    "Merge them, or widen its prior.",
)
_UPPER_BOUND_REMEDY = (
    "The likelihood increases beyond the bound, so its members are no closer substitutes than "
    "other alternatives. Regroup them, or raise the bound with "
    "priors={{{name!r}: pz.Uniform(0, {limit:g})}}."
)
_LOWER_BOUND_REMEDY = "Its members act as one alternative. Merge them."


def _clip_dissimilarity(draw: FloatArray, estimate: FloatArray) -> FloatArray:
    """Keep `draw` positive, with a margin below an `estimate` that is at its lower bound."""
    return draw.clip(np.minimum(estimate, MIN_DISSIMILARITY) / 2)


_DISSIMILARITY = ParameterSpec(
    "dissimilarity",
    ("nest",),
    Support(0, np.inf, _clip_dissimilarity, excludes_lower=True),
    PriorType.BY_LABEL,
    description="Near 0, a nest's alternatives are close substitutes. At 1, it has no effect.",
    default_bounds=(0.0, 1.0),
)


@dataclass(frozen=True, eq=False)
class NestedLogit(Model):
    """Nested logit model, in which alternatives that share a nest are closer substitutes.

    With utilities ``V`` and a nest's dissimilarity ``d``, the probability of an alternative within
    the nest is proportional to ``exp(V / d)``, and the nest has the utility
    ``d * log(sum(exp(V / d)))``. A lower dissimilarity means closer substitutes, and ``d = 1``
    gives the MNL. The variables are ``coef(term)`` and ``dissimilarity(nest)``.

    Parameters
    ----------
    utility : str
        Formula of the systematic utility, such as ``"alt + time + cost"``. The term ``alt``
        adds alternative-specific constants.
    nests : dict
        Members of each nest, by nest name, such as ``{"transit": ["bus", "rail"]}``. A member is
        the label of an alternative, or a dict of inner nests. An alternative in no nest is a child
        of the root.
    shared : bool, default False
        Whether all nests at the same depth have the same dissimilarity.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Priors by variable name, in the units of the data. A value is a PreliZ distribution or a
        dict of distributions by label. ``"dissimilarity"`` applies to the outermost nests, and
        ``"dissimilarity_ratio"`` to an inner nest's dissimilarity divided by its parent's. Both
        default to Beta(2, 1).
    wtp_space : str, optional
        Name of the price term. If given, the other coefficients are parameterized as
        willingness to pay, in units of that term.

    References
    ----------
    Train, K. E. (2009). *Discrete Choice Methods with Simulation*, 2nd edition, chapter 4.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> model = cz.NestedLogit("alt + time + cost", nests={"transit": ["bus", "rail"]})
    >>> model.estimate(data).summary().index[-1]
    'dissimilarity[transit]'
    """

    nests: NestMapping
    shared: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "nests", normalize_nests(self.nests))
        self._validate_nests()
        super().__post_init__()
        if self.shared and isinstance((self.priors or {}).get("dissimilarity"), Mapping):
            raise ValueError(
                "With shared=True, priors['dissimilarity'] must be one distribution, not a dict."
            )

    def _validate_nests(self) -> None:
        """Raise if an alternative is in more than one nest."""
        self._tree.validate_unique_alternatives()

    @cached_property
    def _tree(self) -> NestTree:
        return NestTree.from_nests(self.nests)

    @property
    def _ratio_indices(self) -> IntArray:
        """Index of each nest's free ratio, with shape (nest,)."""
        return self._tree.table[:, NEST_DEPTH] if self.shared else np.arange(len(self._tree.names))

    @property
    def _ratio_labels(self) -> list[Any]:
        """Label of each free ratio."""
        inner_depths = range(1, self._ratio_indices.max() + 1)
        depth_labels = ["shared", *(f"shared {depth + 1}" for depth in inner_depths)]
        return depth_labels if self.shared else list(self._tree.names)

    @property
    def _prior_specs(self) -> ParameterSpecs:
        ratio_spec = replace(_DISSIMILARITY, name="dissimilarity_ratio")
        return {**super()._prior_specs, ratio_spec.name: ratio_spec}

    @property
    def _ratio_priors(self) -> Priors:
        """The user's priors of all ratios, by label, under the single key "dissimilarity".

        The ratio of an outermost nest is its dissimilarity.
        """
        inner_ratio_indices = self._ratio_indices[self._tree.table[:, NEST_DEPTH] > 0]
        is_inner = np.isin(range(len(self._ratio_labels)), inner_ratio_indices)

        priors_by_label: dict[Any, Any] = {}
        for name, mask in (("dissimilarity", ~is_inner), ("dissimilarity_ratio", is_inner)):
            labels = [self._ratio_labels[index] for index in np.flatnonzero(mask)]
            if name in (self.priors or {}) and not labels:
                raise ValueError(f"priors[{name!r}] is for nests within nests, and there are none.")
            user_priors = get_priors_by_index(self.priors or {}, name, labels, "nest")
            priors_by_label |= {labels[index]: prior for index, prior in user_priors.items()}
        return {"dissimilarity": priors_by_label}

    @property
    def _prior_bounds(self) -> FloatArray:
        """Support of each ratio's prior, with shape (ratio, 2)."""
        user_priors = get_priors_by_index(self._ratio_priors, "dissimilarity", self._ratio_labels)
        return np.array(
            [
                get_prior_support(user_priors[index]) if index in user_priors else (0, 1)
                for index in range(len(self._ratio_labels))
            ]
        )

    @property
    def _estimation_bounds(self) -> FloatArray:
        """Bounds (ratio, 2) for point estimation: (0, 1), or up to the prior's upper bound."""
        return np.array([(0, max(upper, 1)) for _, upper in self._prior_bounds])

    @cached_property
    def _parameterization(self) -> NestParameterization:
        """Map from the free ratios to the dissimilarities, with no allocations."""
        ratio_factors = (
            self._tree.ancestor_matrix @ np.eye(len(self._ratio_labels))[self._ratio_indices]
        )
        return NestParameterization(ratio_factors, np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))

    def _get_routes_by_alt(self) -> dict[str, Routes]:
        """Return each alternative's routes, as (nest index, allocation index or -1), by label."""
        return {normalize_label(alt): ((nest, -1),) for alt, _, nest in self._tree.leaves}

    @cached_property
    def _nesting(self) -> Nesting:
        return self._tree.create_nesting(
            self._get_routes_by_alt(), len(self._parameterization.fixed_log_allocations)
        )

    def _create_parameter_specs(self) -> list[ParameterSpec]:
        return [*super()._create_parameter_specs(), _DISSIMILARITY]

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        self._tree.validate_alternatives(design.alts, design.is_binary)
        return {"nest": list(self._tree.names)}

    def _validate_data(self, data: ChoiceData, design: DesignMatrix) -> None:
        self._validate_choice_sets(design)
        jacobian = NestJacobian(
            self.create_likelihood,
            self._parameterization,
            np.linalg.inv(compute_whitening_matrix(design)),
        )
        self._raise_if_unidentified(jacobian.find_unidentified_parameters(design))

    def _get_free_labels(self) -> list[str]:
        """Return a description of each free nest parameter, for error messages."""
        return [f"the dissimilarity of nest {label!r}" for label in self._ratio_labels]

    def _raise_if_unidentified(self, indices: IntArray) -> None:
        """Raise unless `indices`, those of the unidentified free nest parameters, is empty."""
        if len(indices):
            labels = dict.fromkeys(self._get_free_labels()[index] for index in indices)
            raise ValueError(
                f"With the utility {self.utility!r} on these tasks, {' and '.join(labels)} cannot "
                "be identified: the other parameters can offset any change, so every value fits "
                "equally well. Add an attribute that varies from task to task, add tasks that "
                "offer other alternatives, or remove the nest."
            )

    def _validate_choice_sets(self, design: DesignMatrix) -> None:
        """Raise if the choice sets leave a ratio unidentified.

        A ratio requires a task that offers two branches of its nest. A sole outermost nest also
        requires a task that offers an alternative outside it.
        """
        tree = self._tree
        routes = self._nesting.build_route_table(design.alts)
        row_tasks = offsets_to_group_indices(design.task_offsets)
        row_nests = routes[: len(routes) // 2, design.alt]  # (route, row)
        nest_count = len(tree.names)
        parents = tree.table[:, NEST_PARENT]

        # Count the available branches by (nest, task). The last row, index -1, is the root's.
        branch_counts = np.zeros((nest_count + 1, len(design.person)), np.int32)
        np.add.at(branch_counts, (row_nests[0], row_tasks), 1)
        row_allocations = routes[len(row_nests) + 1 :, design.alt]  # of the second and later routes
        for nest_indices, allocation_indices in zip(row_nests[1:], row_allocations, strict=True):
            has_route = allocation_indices >= 0
            np.add.at(branch_counts, (nest_indices[has_route], row_tasks[has_route]), 1)
        for nest in range(nest_count):
            branch_counts[parents[nest]] += branch_counts[nest] > 0

        for ratio_index, label in enumerate(self._ratio_labels):
            if branch_counts[:-1][self._ratio_indices == ratio_index].max() < 2:
                raise ValueError(
                    f"No task offers two members of nest {label!r}, so its dissimilarity cannot be "
                    "identified. Remove the nest."
                )

        outermost_nests = np.flatnonzero(parents < 0)
        if branch_counts[-1].max() < 2 and len(outermost_nests) == 1:
            raise ValueError(
                f"Nest {tree.names[outermost_nests[0]]!r} holds every alternative, so its "
                "dissimilarity only rescales the coefficients and cannot be identified. Leave an "
                "alternative out."
            )

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        return Likelihood.from_design(design, is_panel=False, nesting=self._nesting)

    def _to_structural_parameters(self, params: ParameterDict) -> FloatArray:
        """Convert population-level variables to the likelihood's structural parameter vector."""
        return params["dissimilarity"]

    def _from_structural_parameters(
        self, structural_parameters: Any, xp: Any = np
    ) -> ParameterDict:
        """Convert the structural parameter vector to population-level variables."""
        return {"dissimilarity": structural_parameters[: len(self._tree.names)]}

    def create_distribution_factory(self, design: DesignMatrix) -> MixingDistributionFactory:
        random_spec = self._coefficient_options.resolve_terms(design)
        return lambda params: random_spec.to_distribution(
            params, structural_parameters=self._to_structural_parameters(params)
        )

    def get_posterior_diagnostics(self, posterior: xr.Dataset) -> Diagnostics:
        """Add a diagnostic for each nest whose ratio concentrates at a bound of its prior."""
        dissimilarity = posterior["dissimilarity"].to_numpy()
        parents = self._tree.table[:, NEST_PARENT]
        ratio = dissimilarity / np.where(parents < 0, 1, dissimilarity[..., parents])
        lower, upper = self._prior_bounds.T
        mean = ratio.mean(axis=(0, 1))
        sd = ratio.std(axis=(0, 1))

        diagnostics = []
        for bounds, (meaning, remedy) in (
            (upper[self._ratio_indices], _POSTERIOR_AT_UPPER_BOUND),
            (lower[self._ratio_indices], _POSTERIOR_AT_LOWER_BOUND),
        ):
            for nest in np.flatnonzero(abs(mean - bounds) < _BOUND_DISTANCE_THRESHOLD_SD * sd):
                unit = " times its parent's" if parents[nest] >= 0 else ""
                finding = (
                    f"The dissimilarity of nest {self._tree.names[nest]!r} is at its bound of "
                    f"{bounds[nest]:g}{unit}, so {meaning}."
                )
                diagnostics.append(Diagnostic.from_failure("bound", finding, remedy))
        return (*super().get_posterior_diagnostics(posterior), *diagnostics)

    def _declare_nest_parameters(self, context: ModelBuildContext) -> Tensor:
        """Declare the free nest parameters, and return them as one vector."""
        pilot_ratios = context.get_pilot_value("dissimilarity")
        labels = self._ratio_labels

        def declare_default_prior(indices: IntArray) -> Tensor:
            dim = add_coordinate("free_nest", (labels[index] for index in indices))
            variable = pm.Beta("dissimilarity_free", 2, 1, dims=dim)
            return context.set_initial_value(
                variable, None if pilot_ratios is None else pilot_ratios[indices]
            )

        ratio_context = replace(context, priors=self._ratio_priors)
        return ratio_context.declare_vector(
            "dissimilarity", labels, pilot_ratios, declare_default_prior
        )

    def _declare_variables(self, context: ModelBuildContext) -> LikelihoodParameters:
        coef = declare_coefficients(
            context, self._coefficient_options.resolve_terms(context.design)
        )
        structural_parameters = self._parameterization.to_structural_parameters(
            self._declare_nest_parameters(context), pt
        )
        structural_parameters = pt.specify_shape(
            structural_parameters, self._nesting.parameter_count
        )
        variables = {
            name: context.declare_documented_variable(name, value, self.variable_dims[name])
            for name, value in self._from_structural_parameters(structural_parameters, pt).items()
        }
        if context.is_public:  # the likelihood must depend on the documented variables
            structural_parameters = self._make_structural_tensor(variables)
            structural_parameters = pt.specify_shape(
                structural_parameters, self._nesting.parameter_count
            )
        return LikelihoodParameters(coef, structural_parameters=structural_parameters)

    def _make_structural_tensor(self, variables: dict[str, Tensor]) -> Tensor:
        """Return the structural parameter vector of `variables`, with run-time range checks."""
        dissimilarity = variables["dissimilarity"]
        return raise_if(dissimilarity < 0, "dissimilarity must be positive.", dissimilarity)

    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: None
    ) -> PilotEstimate:
        return fit_nested_logit_pilot(likelihood, self._parameterization, self._prior_bounds)

    def _get_partitioned_objective(self, starts: int | None) -> PartitionedObjectiveSpec | None:
        return PartitionedObjectiveSpec(
            nest_parameterization=self._parameterization,
            ratio_bounds=self._estimation_bounds,
            to_nest_params=self._from_structural_parameters,
            mark_active_bounds=self._mark_bounds,
            raise_unidentified_error=self._raise_if_unidentified,
        )

    def _get_active_bounds(self, point: PointEstimate) -> IntArray:
        """Return `point.active_bounds` of the nest parameters, which follow the coefficients."""
        assert point.active_bounds is not None
        return point.active_bounds[len(point.params["coef"]) :]

    def _mark_bounds(self, point: PointEstimate) -> PointEstimate:
        """Give each parameter at a bound a diagnostic, and NaN as its standard error."""
        assert point.se is not None
        active_bounds = self._get_active_bounds(point)[self._ratio_indices]

        diagnostics = []
        for nest in np.flatnonzero(active_bounds):
            is_inner = self._tree.table[nest, NEST_PARENT] >= 0
            bound = MIN_DISSIMILARITY
            remedy = _LOWER_BOUND_REMEDY
            if active_bounds[nest] > 0:
                bound = self._estimation_bounds[self._ratio_indices[nest], 1]
                prior_name = "dissimilarity_ratio" if is_inner else "dissimilarity"
                remedy = _UPPER_BOUND_REMEDY.format(name=prior_name, limit=5 * bound)
            unit = " times its parent's" if is_inner else ""
            finding = (
                f"The dissimilarity of nest {self._tree.names[nest]!r} is at its bound of "
                f"{bound:g}{unit}, so it has no standard error, and the other errors hold it fixed "
                "there."
            )
            diagnostics.append(Diagnostic.from_failure("bound", finding, remedy))

        se = np.where(active_bounds == 0, point.se["dissimilarity"], np.nan)
        return replace(
            point, se=point.se | {"dissimilarity": se}, bound_diagnostics=tuple(diagnostics)
        )

    def estimate(self, data: ChoiceData, *, random_seed: RandomSeed = None) -> Estimate:
        """Estimate the parameters by maximum likelihood.

        Each dissimilarity is constrained to between 0.01 and 1 times its parent's. If the support
        of its prior extends above 1, that is the upper bound instead.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        random_seed : int or numpy.random.Generator, optional
            Unused, since the estimator is deterministic.

        Returns
        -------
        Estimate
            The parameters, with standard errors from the Hessian. A parameter at a bound has a
            standard error of NaN, and an entry in ``notes``.

        Raises
        ------
        ValueError
            If the data do not identify a dissimilarity or an allocation.
        """

        def run_estimator(
            likelihood: Likelihood, random_spec: RandomCoefficientSpec
        ) -> PointEstimate:
            point = estimate_nested_logit(
                likelihood,
                random_spec.transform,
                self._parameterization,
                self._estimation_bounds,
                self._from_structural_parameters,
            )
            return self._mark_bounds(point)

        return self._compute_estimate(data, run_estimator)
