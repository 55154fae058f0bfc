"""The cross-nested logit model.

A route is the membership of an alternative in one nest. Each route of an alternative that is in
several nests has an allocation, and the free allocations are parameterized by stick breaking.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.point_estimate import PointEstimate
from choicezoo.likelihood.nesting import Routes
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.models.nested import NestedLogit
from choicezoo.parameters.nest_parameters import NestParameterization
from choicezoo.parameters.spec import PROBABILITY, ParameterDict, ParameterSpec, PriorType
from choicezoo.pymc_model.context import ModelBuildContext, add_coordinate
from choicezoo.pymc_model.documented_variables import CONSTRAINT_TOLERANCE, raise_if
from choicezoo.utils.diagnostic import Diagnostic
from choicezoo.utils.labels import format_values, make_unknown_name_error, normalize_label
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray, IntArray

_ALLOCATION_CONCENTRATION = 2.0  # of the default Dirichlet prior
_ALLOCATION_SUM_TOLERANCE = 1e-6
_ALLOCATION = ParameterSpec(
    "allocation",
    ("member",),
    PROBABILITY,
    PriorType.HYPERPARAMETER,
    description="The fraction of an alternative that belongs to a nest.",
    hyperparameter_description="a Dirichlet's concentration",
)


class _Route(NamedTuple):
    """The membership of an alternative in one nest."""

    alt: str
    nest_name: str  # of the nest that lists the alternative
    nest_index: int  # of its parent in the tree, or -1 for the root


@dataclass(frozen=True, eq=False)
class CrossNestedLogit(NestedLogit):
    """Cross-nested logit model, a nested logit in which an alternative may be in several nests.

    An alternative with utility ``V`` enters each of its nests with ``V + log(allocation)``, and its
    allocations sum to 1. The variables are those of ``NestedLogit``, and ``allocation(member)``
    for the allocations that are estimated.

    Parameters
    ----------
    utility : str
        Formula of the systematic utility, such as ``"alt + time + cost"``. The term ``alt``
        adds alternative-specific constants.
    nests : dict
        Members of each nest, by nest name, as in ``NestedLogit``. At least one alternative must be
        in two or more nests.
    shared : bool, default False
        Whether all nests at the same depth have the same dissimilarity.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Priors by variable name, as in ``NestedLogit``. ``"allocation"`` takes a number, the
        concentration of a symmetric Dirichlet distribution, which defaults to 2.
    wtp_space : str, optional
        Name of the price term. If given, the other coefficients are parameterized as
        willingness to pay, in units of that term.
    allocation : dict, optional
        Fixed allocations by alternative and nest name, such as
        ``{"train": {"rail": 0.5, "slow": 0.5}}``. The allocations of other alternatives are
        estimated.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> nests = {"transit": ["bus", "rail"], "road": ["bus", "car"]}
    >>> allocation = {"bus": {"transit": 0.5, "road": 0.5}}
    >>> model = cz.CrossNestedLogit("alt + time + cost", nests, allocation=allocation)
    >>> model.estimate(data).params["nest"].values.tolist()
    ['transit', 'road']
    """

    _: KW_ONLY
    allocation: Mapping[Any, Mapping[Any, float]] | None = None

    def _validate_nests(self) -> None:
        """Validate the cross-nested alternatives, then copy and validate `allocation`."""
        if not self._routes:
            raise ValueError(
                "No alternative is in two nests, so this is a NestedLogit. Use NestedLogit instead."
            )
        for route in self._routes:
            occurrence_count = sum(
                (other.alt, other.nest_index) == (route.alt, route.nest_index)
                for other in self._routes
            )
            if occurrence_count > 1:
                raise ValueError(
                    f"nests= lists {route.alt!r} twice in one nest, or as the only member of two "
                    "nests. List it once."
                )

        allocation = {} if self.allocation is None else self.allocation
        if not isinstance(allocation, Mapping) or not all(
            isinstance(alt_allocations, Mapping) for alt_allocations in allocation.values()
        ):
            raise TypeError(
                "allocation= must be a dict such as {'train': {'rail': 0.3, 'public': 0.7}}."
            )
        allocation = {alt: dict(alt_allocations) for alt, alt_allocations in allocation.items()}
        object.__setattr__(self, "allocation", allocation)

        for alt, alt_allocations in self._fixed_allocations.items():
            nest_names = [route.nest_name for route in self._routes if route.alt == alt]
            if not nest_names:
                cross_nested_alts = dict.fromkeys(route.alt for route in self._routes)
                raise make_unknown_name_error(
                    "shared alternative", alt, cross_nested_alts, "allocation="
                )

            values = alt_allocations.values()
            is_positive = all(isinstance(value, Real) and value > 0 for value in values)
            if (
                set(alt_allocations) != set(nest_names)
                or not is_positive
                or abs(sum(values) - 1) > _ALLOCATION_SUM_TOLERANCE
            ):
                raise ValueError(
                    f"allocation[{alt!r}] needs a number above 0 for each of the nests "
                    f"{format_values(nest_names, 20)}, and they must add up to 1."
                )

    @property
    def _fixed_allocations(self) -> dict[str, dict[str, float]]:
        """`allocation`, with its keys normalized to text."""
        return {
            normalize_label(alt): {
                normalize_label(name): value for name, value in alt_allocations.items()
            }
            for alt, alt_allocations in (self.allocation or {}).items()
        }

    @cached_property
    def _routes(self) -> list[_Route]:
        """Routes of the cross-nested alternatives, ordered as in the structural parameters."""
        all_routes = [
            _Route(normalize_label(alt), normalize_label(nest_name), nest_index)
            for alt, nest_name, nest_index in self._tree.leaves
        ]
        alts = [route.alt for route in all_routes]
        return sorted(
            (route for route in all_routes if alts.count(route.alt) > 1),
            key=lambda route: alts.index(route.alt),
        )

    @cached_property
    def _estimated_route_indices(self) -> IntArray:
        """Indices of the routes whose allocations are not fixed."""
        return np.flatnonzero([route.alt not in self._fixed_allocations for route in self._routes])

    @cached_property
    def _same_alt_matrix(self) -> FloatArray:
        """Matrix (route, route) that is 1 where both routes belong to the same alternative."""
        return np.array(
            [[route.alt == other.alt for other in self._routes] for route in self._routes], float
        )

    @cached_property
    def _parameterization(self) -> NestParameterization:
        # An alternative's last route has no stick-breaking fraction: it takes the remainder.
        has_later_route = np.triu(self._same_alt_matrix, 1).any(axis=1)
        estimated_indices = self._estimated_route_indices
        fraction_indices = estimated_indices[has_later_route[estimated_indices]]

        fixed_allocations = [
            self._fixed_allocations.get(route.alt, {}).get(route.nest_name, 1.0)
            for route in self._routes
        ]
        fraction_factors = np.eye(len(fixed_allocations))[:, fraction_indices]
        remainder_factors = np.tril(self._same_alt_matrix, -1)[:, fraction_indices]
        return replace(
            super()._parameterization,
            fraction_indicators=fraction_factors,
            remainder_indicators=remainder_factors,
            fixed_log_allocations=np.log(fixed_allocations),
        )

    def _get_routes_by_alt(self) -> dict[str, Routes]:
        # In the structural parameters, the allocations follow the dissimilarities.
        routes_by_alt: dict[str, Routes] = {}
        for allocation_index, route in enumerate(self._routes, len(self._tree.names)):
            earlier_routes = routes_by_alt.get(route.alt, ())
            routes_by_alt[route.alt] = (*earlier_routes, (route.nest_index, allocation_index))
        return super()._get_routes_by_alt() | routes_by_alt

    def _create_parameter_specs(self) -> list[ParameterSpec]:
        specs = super()._create_parameter_specs()
        return [*specs, _ALLOCATION] if len(self._estimated_route_indices) else specs

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        members = [
            f"{self._routes[index].alt} in {self._routes[index].nest_name}"
            for index in self._estimated_route_indices
        ]
        return super()._get_coords(design) | ({"member": members} if members else {})

    def _sum_allocations(self, params: ParameterDict) -> FloatArray:
        """Return, for each estimated route, the sum of its alternative's allocations."""
        indices = self._estimated_route_indices
        return self._same_alt_matrix[np.ix_(indices, indices)] @ params["allocation"]

    def _validate_params(self, params: ParameterDict, design: DesignMatrix) -> ParameterDict:
        if (
            len(self._estimated_route_indices)
            and abs(self._sum_allocations(params) - 1).max() > _ALLOCATION_SUM_TOLERANCE
        ):
            raise ValueError("In params, each alternative's allocations must add up to 1.")
        return super()._validate_params(params, design)

    def _to_structural_parameters(self, params: ParameterDict) -> FloatArray:
        log_allocations = self._parameterization.fixed_log_allocations.copy()
        if len(self._estimated_route_indices):
            allocations = params["allocation"] / self._sum_allocations(params)
            log_allocations[self._estimated_route_indices] = np.log(allocations + TINY)
        return np.append(super()._to_structural_parameters(params), log_allocations)

    def _from_structural_parameters(
        self, structural_parameters: Any, xp: Any = np
    ) -> ParameterDict:
        params = super()._from_structural_parameters(structural_parameters, xp)
        if len(self._estimated_route_indices):
            allocation_indices = len(self._tree.names) + self._estimated_route_indices
            params["allocation"] = xp.exp(structural_parameters[allocation_indices])
        return params

    def _get_free_labels(self) -> list[str]:
        alts = [
            self._routes[index].alt
            for index in self._parameterization.fraction_indicators.argmax(axis=0)
        ]
        return [*super()._get_free_labels(), *(f"the allocation of {alt!r}" for alt in alts)]

    def _mark_bounds(self, point: PointEstimate) -> PointEstimate:
        point = super()._mark_bounds(point)
        assert point.se is not None
        is_at_bound = self._parameterization.find_bound_allocations(self._get_active_bounds(point))
        is_at_bound = is_at_bound[self._estimated_route_indices]
        if not is_at_bound.any():
            return point

        routes = [self._routes[index] for index in self._estimated_route_indices[is_at_bound]]
        members = format_values(f"{route.alt} in {route.nest_name}" for route in routes)
        diagnostic = Diagnostic.from_failure(
            "bound",
            f"The allocation of {members} is at its bound of 0 or 1, so it has no standard error, "
            "and the other errors hold it fixed there.",
            "Remove the alternative from any nest where its allocation is 0.",
        )
        se = point.se | {"allocation": np.where(is_at_bound, np.nan, point.se["allocation"])}
        return replace(point, se=se, bound_diagnostics=(*point.bound_diagnostics, diagnostic))

    def _make_structural_tensor(self, variables: dict[str, Tensor]) -> Tensor:
        log_allocations = pt.as_tensor(self._parameterization.fixed_log_allocations)
        indices = self._estimated_route_indices
        if len(indices):
            allocation = variables["allocation"]
            is_invalid = (allocation < 0) | (
                abs(self._sum_allocations(variables) - 1) > CONSTRAINT_TOLERANCE
            )
            message = "Each alternative's values of allocation must be at least 0 and sum to 1."
            allocation = raise_if(is_invalid, message, allocation)
            log_allocations = log_allocations[indices].set(pt.log(allocation + TINY))
        return pt.concatenate([super()._make_structural_tensor(variables), log_allocations])

    def _declare_nest_parameters(self, context: ModelBuildContext) -> Tensor:
        ratios = super()._declare_nest_parameters(context)
        later_route_counts = self._parameterization.remaining_allocation_counts
        if not len(later_route_counts):
            return ratios

        # Stick breaking with these Beta fractions gives a symmetric Dirichlet distribution.
        concentration = context.priors.get("allocation", _ALLOCATION_CONCENTRATION)
        dim = add_coordinate("fraction", range(len(later_route_counts)))
        fractions = pm.Beta(
            "allocation_free", concentration, concentration * later_route_counts, dims=dim
        )
        return pt.concatenate(
            [ratios, context.set_initial_value(fractions, context.get_pilot_value("fraction"))]
        )
