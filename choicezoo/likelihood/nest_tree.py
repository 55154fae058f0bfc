"""Parse and validate the `nests` argument as a tree of nests."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from choicezoo.likelihood.nesting import NEST_DEPTH, NEST_PARENT, Nesting, Routes
from choicezoo.utils.labels import (
    format_values,
    get_label_indices,
    make_unknown_name_error,
    normalize_label,
)
from choicezoo.utils.typing import FloatArray, IntArray

type NestMapping = Mapping[Any, Any]

MAX_NEST_DEPTH = 30
_LEAF_NEST_FIELD = 2  # the index of the nest index within an entry of `NestTree.leaves`


def normalize_nests(nests: NestMapping, depth: int = 0) -> dict[Any, tuple[Any, ...]]:
    """Return `nests` with each nest's members as a tuple of alternatives and of inner dicts."""
    if not isinstance(nests, Mapping):
        raise TypeError("nests= must be a dict such as {'ground': ['train', 'bus']}.")
    if depth == MAX_NEST_DEPTH:
        raise ValueError(f"nests= is deeper than the limit of {MAX_NEST_DEPTH}. Merge some levels.")

    normalized_nests = {}
    for name, value in nests.items():
        is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        members = tuple(value) if is_collection else (value,)
        if any(isinstance(member, list | set) for member in members):
            raise ValueError(
                f"Nest {name!r} holds a list with no name. Write an inner nest as a dict, as in "
                "['car', {'public': ['bus', 'train']}]."
            )
        normalized_nests[name] = tuple(
            normalize_nests(member, depth + 1) if isinstance(member, Mapping) else member
            for member in members
        )
    return normalized_nests


@dataclass(frozen=True, eq=False)
class NestTree:
    """A tree of nests, numbered in post-order, so that each nest follows its descendants.

    A nest with one member has no dissimilarity, so it is replaced by that member.

    Attributes
    ----------
    names
        Name of each nest.
    table
        Shape (nest, 3): the lowest index in the nest's subtree, its parent's index or -1 for the
        root, and its depth.
    leaves
        One entry per occurrence of an alternative: its label, the name of the nest that lists it,
        and the index of its parent nest, or -1 for the root.
    """

    names: tuple[Any, ...]
    table: IntArray
    leaves: tuple[tuple[Any, Any, int], ...]

    @classmethod
    def from_nests(cls, nests: NestMapping) -> Self:
        """Build the tree from the output of `normalize_nests`."""
        names: list[Any] = []
        listed_names: list[str] = []  # includes the nests with one member
        rows: list[list[int]] = []
        leaves: list[list[Any]] = []

        def visit_members(members: Iterable[Any], name: Any) -> Iterator[tuple[list[Any], int]]:
            """Record the children of nest `name`, and yield (record, parent field) for each."""
            for member in members:
                if not isinstance(member, Mapping):
                    leaves.append([member, name, -1])
                    yield leaves[-1], _LEAF_NEST_FIELD
                    continue

                for inner_name, inner_members in member.items():
                    listed_names.append(normalize_label(inner_name))
                    lowest_index = len(rows)
                    children = list(visit_members(inner_members, inner_name))
                    if len(children) < 2:
                        yield from children
                        continue

                    for child, parent_field in children:
                        child[parent_field] = len(rows)
                    names.append(inner_name)
                    rows.append([lowest_index, -1, 0])
                    yield rows[-1], NEST_PARENT

        list(visit_members([nests], None))

        duplicate_names = sorted({name for name in listed_names if listed_names.count(name) > 1})
        if duplicate_names:
            raise ValueError(
                f"nests= has more than one nest named {format_values(duplicate_names)}. Rename one."
            )
        if not rows:
            raise ValueError("No nest has two or more members, so this is an MNL. Use MNL instead.")

        for row in reversed(rows):
            row[NEST_DEPTH] = 0 if row[NEST_PARENT] < 0 else rows[row[NEST_PARENT]][NEST_DEPTH] + 1
        return cls(tuple(names), np.array(rows, np.int64), tuple(map(tuple, leaves)))

    def validate_unique_alternatives(self) -> None:
        """Raise if an alternative occurs more than once."""
        label_counts = Counter(normalize_label(alt) for alt, *_ in self.leaves)
        duplicate_labels = sorted(
            label for label, occurrence_count in label_counts.items() if occurrence_count > 1
        )
        if duplicate_labels:
            raise ValueError(
                f"nests= lists {format_values(duplicate_labels)} more than once. Put each in one "
                "nest, or fit CrossNestedLogit."
            )

    def validate_alternatives(self, alts: Iterable[Any], is_binary: bool) -> None:
        """Raise if the choices are binary, or if the tree has an alternative not in `alts`."""
        if is_binary:
            raise ValueError(
                "A pick is a binary choice on one item, so there is nothing to nest. Fit a model "
                "without nests."
            )

        alt_indices = get_label_indices([alt for alt, *_ in self.leaves], alts)
        for (alt, name, _), alt_index in zip(self.leaves, alt_indices, strict=True):
            if alt_index < 0:
                raise make_unknown_name_error("alternative", alt, alts, f"nest {name!r}")

    def create_nesting(
        self, routes_by_alt: Mapping[str, Routes], allocation_count: int = 0
    ) -> Nesting:
        """Create the nesting structure that the likelihood kernels read."""
        return Nesting(self.names, self.table, routes_by_alt, len(self.names) + allocation_count)

    @property
    def ancestor_matrix(self) -> FloatArray:
        """Matrix (nest, nest) that is 1 where the column is the row's nest or an ancestor of it."""
        nest_indices = np.arange(len(self.names))
        row_indices = nest_indices[:, None]
        is_in_subtree = (self.table[:, 0] <= row_indices) & (row_indices <= nest_indices)
        return is_in_subtree.astype(float)
