"""Benson, Kumar and Tomkins's algorithm that recovers a nest tree from queries on triples."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from choicezoo.iia.nests.tree import NestTree, TreeNode, label_tree
from choicezoo.utils.labels import format_values

HIGHER = 1
EQUAL = 0
LOWER = -1


def recover_tree(alternatives: Iterable[Any], oracle: Callable[[Any, Any, Any], int]) -> NestTree:
    """Recover the nest tree of N alternatives from fewer than N² queries to an oracle.

    Every answer is assumed to be exact. For observed choices, use ``learn_tree``.

    Parameters
    ----------
    alternatives : iterable
        The distinct labels of the alternatives.
    oracle : callable
        Called as ``oracle(i, j, k)`` with three labels. It must return ``HIGHER`` (1) if k is
        nearer to i than to j in the tree, so that offering k lowers the share of i against j,
        ``LOWER`` (-1) if k is nearer to j, and ``EQUAL`` (0) otherwise.

    Returns
    -------
    NestTree
        The tree, with nests named "nest 1", "nest 2" and so on.

    Raises
    ------
    ValueError
        If ``alternatives`` has duplicates, or ``oracle`` returns any other value.

    References
    ----------
    Benson, A. R., Kumar, R. and Tomkins, A. (2016). On the relevance of irrelevant alternatives.

    Examples
    --------
    >>> import choicezoo as cz
    >>> def compare_triple(i, j, k):
    ...     return int("bus" in k) * (("bus" in i) - ("bus" in j))
    >>> cz.iia.recover_tree(["red bus", "car", "blue bus", "bike"], compare_triple).nests
    {'nest 1': ['red bus', 'blue bus']}
    """
    labels = list(alternatives)
    duplicates = [label for label, frequency in Counter(labels).items() if frequency > 1]
    if duplicates:
        raise ValueError(f"The alternatives repeat {format_values(duplicates)}. List each once.")

    def query_oracle(*nodes: TreeNode) -> int:
        triple = [labels[next(iter(node))] for node in nodes]  # any leaf represents its subtree
        answer = oracle(*triple)
        if isinstance(answer, bool) or answer not in (HIGHER, EQUAL, LOWER):
            raise ValueError(
                f"The oracle answered {answer!r} for {format_values(triple)}. It must return 1 "
                "(HIGHER), 0 (EQUAL) or -1 (LOWER)."
            )
        return answer

    # Each stack entry is a list of subtrees to join. If they descend from a node that has already
    # been found, the entry also has a sibling: another child of that node.
    nests: set[TreeNode] = set()
    stack: list[tuple[list[TreeNode], TreeNode | None]]
    stack = [([frozenset([item]) for item in range(len(labels))], None)]
    while stack:
        nodes, sibling = stack.pop()
        if len(nodes) < 2:
            continue

        # Partition the subtrees by their relation to the lowest common ancestor of i and j.
        i, j, *other_nodes = nodes
        branch_i = [i]
        branch_j = [j]
        other_branches: list[TreeNode] = []
        outside_ancestor: list[TreeNode] = []
        for k in other_nodes:
            answer = query_oracle(i, j, k)
            if answer == HIGHER:
                branch_i.append(k)
            elif answer == LOWER:
                branch_j.append(k)
            elif query_oracle(i, k, j) == EQUAL:
                other_branches.append(k)
            else:
                outside_ancestor.append(k)
        ancestor = frozenset().union(*branch_i, *branch_j, *other_branches)

        # The top node of an entry is not a nest if i is no nearer to j than to the sibling.
        if outside_ancestor or sibling is None or query_oracle(i, sibling, j) != EQUAL:
            nests.add(ancestor)
        stack += [
            (branch_i, None),
            (branch_j, None),
            (other_branches, i),
            ([ancestor, *outside_ancestor], sibling),
        ]

    proper_nests = frozenset(nest for nest in nests if len(nest) < len(labels))
    return NestTree(label_tree(proper_nests, labels)[0])
