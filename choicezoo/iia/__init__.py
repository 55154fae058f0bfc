"""Tests of the independence of irrelevant alternatives (IIA), and learning of nest structures."""

from choicezoo.iia.filters import close_in, nearby, shares_tag
from choicezoo.iia.nests.learn import LearnedTree, learn_tree
from choicezoo.iia.nests.oracle import EQUAL, HIGHER, LOWER, recover_tree
from choicezoo.iia.nests.tree import NestTree
from choicezoo.iia.pairwise_tests import rates, test
from choicezoo.iia.results import IIATests
from choicezoo.iia.specification_tests import hausman_mcfadden, small_hsiao

__all__ = [
    "EQUAL",
    "HIGHER",
    "LOWER",
    "IIATests",
    "LearnedTree",
    "NestTree",
    "close_in",
    "hausman_mcfadden",
    "learn_tree",
    "nearby",
    "rates",
    "recover_tree",
    "shares_tag",
    "small_hsiao",
    "test",
]
