"""Two representations of a nest tree: sets of indices for the search, and labels for users."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

type TreeNode = frozenset[int]  # the indices of the items in its subtree
type NestSet = frozenset[TreeNode]  # all the nests of a tree, without its root and its leaves


def build_child_map(nests: NestSet, item_count: int) -> dict[TreeNode, list[TreeNode]]:
    """Map each nest to its children. The keys ascend in size, so the last one is the root."""
    outermost_node = [frozenset([item]) for item in range(item_count)]  # so far, for each item
    nests_by_size = sorted(nests, key=lambda nest: (len(nest), min(nest)))
    children = {}
    for nest in [*nests_by_size, frozenset(range(item_count))]:
        children[nest] = sorted({outermost_node[item] for item in nest}, key=min)
        for item in nest:
            outermost_node[item] = nest
    return children


def label_tree(nests: NestSet, labels: Sequence[Any]) -> tuple[list[Any], dict[TreeNode, str]]:
    """Return the root's members in the format of `nests=`, and the nests' names in pre-order."""
    children = build_child_map(nests, len(labels))
    root: list[Any] = []
    nest_names: dict[TreeNode, str] = {}

    stack: list[tuple[TreeNode, list[Any]]]
    stack = [(child, root) for child in reversed(children[frozenset(range(len(labels)))])]
    while stack:
        node, parent_members = stack.pop()
        if node not in nests:
            parent_members.append(labels[min(node)])
            continue
        nest_names[node] = f"nest {len(nest_names) + 1}"
        nest_members: list[Any] = []
        parent_members.append({nest_names[node]: nest_members})
        stack += [(child, nest_members) for child in reversed(children[node])]
    return root, nest_names


@dataclass(frozen=True, eq=False, repr=False)
class NestTree:
    """A tree of nests whose leaves are alternatives.

    Parameters
    ----------
    root : sequence
        The top level of the tree. Each element is the label of an alternative in no nest, or a dict
        from a nest's name to a list of its members in the same format.

    Examples
    --------
    >>> import choicezoo as cz
    >>> cz.iia.NestTree(["car", {"transit": ["bus", "rail"]}])
    root
    ├─ car
    └─ transit
       ├─ bus
       └─ rail
    """

    root: Sequence[Any]

    @property
    def nests(self) -> dict[Any, Any]:
        """The ``nests`` argument for ``NestedLogit`` or ``TreeLogit``, empty for a flat tree."""
        top_level_nests = (member for member in self.root if isinstance(member, Mapping))
        return {name: members for nest in top_level_nests for name, members in nest.items()}

    @property
    def flat(self) -> bool:
        """Whether the tree has no nest, in which case the model to fit is ``MNL``."""
        return not self.nests

    @property
    def members(self) -> dict[Any, frozenset[Any]]:
        """The alternatives in each nest, at any depth."""
        leaves_by_nest: dict[Any, list[Any]] = {}
        for ancestors, label, is_nest in self.walk():
            if not is_nest:
                for nest in ancestors:
                    leaves_by_nest.setdefault(nest, []).append(label)
        return {name: frozenset(labels) for name, labels in leaves_by_nest.items()}

    def walk(self) -> Iterator[tuple[tuple[Any, ...], Any, bool]]:
        """Iterate over the nests and alternatives in depth-first pre-order.

        Yields
        ------
        ancestors : tuple
            The names of the nests that contain the node, from the outermost inward.
        label : object
            The name of the nest, or the label of the alternative.
        is_nest : bool
            Whether the node is a nest.
        """
        stack: list[tuple[tuple[Any, ...], Any]] = [((), member) for member in reversed(self.root)]
        while stack:
            ancestors, member = stack.pop()
            if not isinstance(member, Mapping):
                yield ancestors, member, False
            elif len(member) != 1:
                stack += [(ancestors, {name: member[name]}) for name in reversed(list(member))]
            else:
                ((name, children),) = member.items()
                yield ancestors, name, True
                stack += [((*ancestors, name), child) for child in reversed(children)]

    def format_nest_label(self, nest: Any) -> str:
        """Return the text that displays and plots show for the nest with this name."""
        return str(nest)

    def __repr__(self) -> str:
        # The lines are built from the last one up, tracking the depths that have a later sibling.
        lines = []
        open_depths: set[int] = set()
        for ancestors, label, is_nest in reversed(list(self.walk())):
            depth = len(ancestors)
            indent = "".join("│  " if level in open_depths else "   " for level in range(depth))
            connector = "├─ " if depth in open_depths else "└─ "
            text = self.format_nest_label(label) if is_nest else str(label)
            lines.append(indent + connector + text)
            open_depths = {level for level in open_depths if level < depth} | {depth}
        return "\n".join(["root", *reversed(lines)])
