"""The assignment of alternatives to nests, in the form that the nested logit kernel reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from choicezoo.utils.labels import normalize_label
from choicezoo.utils.typing import IntArray

# The columns of `PackedDesign.nest_table`. `Nesting.tree` has the first three.
NEST_FIRST_DESCENDANT, NEST_PARENT, NEST_DEPTH, NEST_INCLUSIVE = range(4)

# A route is one path from the root to an alternative. It is stored as the index of its innermost
# nest and the index of its log allocation in `structural_parameters`, with -1 for none.
type Routes = tuple[tuple[int, int], ...]

UNNESTED_ROUTES: Routes = ((-1, -1),)


@dataclass(frozen=True, eq=False)
class Nesting:
    """A tree of nests, and the routes of the alternatives through it.

    Attributes
    ----------
    names
        The labels of the nests in post-order: each nest follows its descendants.
    tree
        Shape (nest, 3): the lowest nest index in the nest's subtree, its parent or -1, and its
        depth.
    routes_by_alternative
        The routes of each nested alternative, keyed by its normalized label.
    parameter_count
        The length of `structural_parameters`.
    has_inclusive_value
        Whether a nest's utility is the inclusive value of its available members. Otherwise it is a
        constant in `structural_parameters`.
    """

    names: tuple[Any, ...]
    tree: IntArray
    routes_by_alternative: Mapping[str, Routes]
    parameter_count: int
    has_inclusive_value: bool = True

    def build_route_table(self, alts: Iterable[Any]) -> IntArray:
        """Return an array (2 * route, alt): all innermost nests, then all allocation indices.

        Alternatives with fewer routes are padded with -1.
        """
        alternative_routes = [
            self.routes_by_alternative.get(normalize_label(alt), UNNESTED_ROUTES) for alt in alts
        ]
        route_count = max(map(len, alternative_routes))
        padded_routes = np.array(
            [
                routes + UNNESTED_ROUTES * (route_count - len(routes))
                for routes in alternative_routes
            ]
        )
        return padded_routes.T.reshape(2 * route_count, -1)

    def with_routes(self, label: Any, routes: Routes) -> Self:
        """Return a copy in which the alternative `label` has these `routes`."""
        return replace(
            self,
            routes_by_alternative={**self.routes_by_alternative, normalize_label(label): routes},
        )
