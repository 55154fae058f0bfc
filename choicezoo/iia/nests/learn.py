"""Learning a nest structure from observed choices."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.formula import get_name_tokens
from choicezoo.iia import preprocessing
from choicezoo.iia.choice_set_counts import ChoiceSetCounts
from choicezoo.iia.nests.greedy_search import TreeFitter, compute_nest_penalty, search_nest_tree
from choicezoo.iia.nests.likelihood import FittedTree, fit_tree_to_counts
from choicezoo.iia.nests.tree import NestSet, NestTree, build_child_map, label_tree
from choicezoo.iia.results import format_paragraphs
from choicezoo.models.mnl import MNL
from choicezoo.models.nested import NestedLogit
from choicezoo.models.tree_logit import TreeLogit
from choicezoo.utils.labels import format_values
from choicezoo.utils.threads import limit_blas_threads
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_probability
from choicezoo.utils.warnings import ConvergenceWarning, SeparationWarning

MAX_ALTERNATIVES = 100
MAX_ALTERNATIVES_WITH_UTILITY = 30
MAX_ALTERNATIVES_TIMES_CELLS = 20_000_000
MAX_CELL_PAIRS = 30_000_000  # within choice sets

_NO_EVIDENCE_MESSAGE = (
    "Every task offers the same choice set, so the choice sets hold no evidence on nests."
)


@dataclass(frozen=True, eq=False, repr=False)
class LearnedTree(NestTree):
    """A nest structure that ``learn_tree`` selected, with its fit.

    Attributes
    ----------
    root : sequence
        The top level of the tree: alternatives in no nest, and dicts from a nest's name to its
        members.
    utility : str
        The utility formula of the search. It is ``"alt"`` if none was given.
    ratios : pandas.Series
        Each nest's dissimilarity divided by its parent's. A ratio of 1 is equivalent to no nest,
        and a ratio of 0 is a nest as in ``TreeLogit``.
    loglik : float
        The maximized log-likelihood of the tree.
    flat_loglik : float
        The maximized log-likelihood of the MNL on the same choices.
    charge : float
        The penalty per nest: the minimum log-likelihood that a nest had to add.
    tight : bool
        Whether a likelihood-ratio test fails to reject that all ratios are 0.
    notes : tuple of str
        The caveats that apply to these data.
    """

    utility: str
    ratios: pd.Series
    loglik: float
    flat_loglik: float
    charge: float
    tight: bool
    notes: tuple[str, ...]

    @property
    def model(self) -> MNL | NestedLogit | TreeLogit:
        """The unfitted model that ``verdict`` recommends."""
        if self.flat:
            return MNL(self.utility)
        return TreeLogit(self.nests) if self.tight else NestedLogit(self.utility, self.nests)

    @property
    def verdict(self) -> str:
        """A summary of the search, with the model to fit next."""
        if self.flat:
            return (
                f"No nest adds {self.charge:.1f} to the MNL's log-likelihood of {self.loglik:.2f}, "
                f"so the tree is flat and .nests is empty. Fit cz.MNL({self.utility!r}), since "
                "NestedLogit needs a nest. A small sample can miss a weak nest."
            )

        if self.tight:
            recommendation = (
                "Ratios of 0 fit about as well, so fit cz.TreeLogit(tree.nests), or give "
                "nests=tree.nests to NestedLogit to add attributes."
            )
        else:
            recommendation = f"Fit cz.NestedLogit({self.utility!r}, nests=tree.nests)."
        return (
            f"The nests raise the log-likelihood from {self.flat_loglik:.2f} to {self.loglik:.2f}. "
            f"{recommendation} The nests were selected on these choices, so evaluate them on "
            "held-out data."
        )

    def format_nest_label(self, nest: Any) -> str:
        return f"{nest} (ratio {self.ratios[nest]:.2f})"

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{format_paragraphs([self.verdict, *self.notes])}"


def learn_tree(
    data: ChoiceData,
    utility: str | None = None,
    *,
    alpha: float = 0.01,
    one_per_person: bool = False,
    random_seed: RandomSeed = 0,
) -> LearnedTree:
    """Search for the nest structure that best explains the choices.

    The search is greedy, and starts from the flat tree. A new nest must pass a likelihood-ratio
    test with a Bonferroni correction. An outside option, or an alternative that is never chosen, is
    in no nest.

    Parameters
    ----------
    data : ChoiceData
        Choices among three or more alternatives. Only first choices are used, and any weights must
        be integer frequencies.
    utility : str, default None
        A utility formula. With one, each candidate tree is fitted as a ``NestedLogit``, which also
        works if only the attributes vary. Without one, the search uses how the choice shares change
        with the choice set, and no choice set needs to recur.
    alpha : float, default 0.01
        An upper bound, in large samples, on the probability of finding a nest where there is none.
    one_per_person : bool, default False
        Whether to use one randomly drawn choice per person, so that the choices are independent.
    random_seed : int or numpy.random.Generator, default 0
        The seed for ``one_per_person``. It affects nothing else.

    Returns
    -------
    LearnedTree
        The selected nests, their fit, and the model to fit next.

    Raises
    ------
    ValueError
        If there is no ``utility`` and every task has the same choice set, or if the data exceed the
        size limits, which include 100 alternatives (30 with a ``utility``).

    Examples
    --------
    >>> import choicezoo as cz
    >>> data = cz.datasets.nine_items(tasks=20_000, random_seed=0)
    >>> tree = cz.iia.learn_tree(data)
    >>> sorted("".join(sorted(members)) for members in tree.members.values())
    ['ABC', 'DE', 'FG', 'FGHI', 'HI']
    """
    alpha = validate_probability("alpha", alpha)
    rng = np.random.default_rng(random_seed)
    data, notes = preprocessing.prepare_first_choices(data, one_per_person, rng)
    task_counts = ChoiceSetCounts.from_tasks(data)
    counts = task_counts.merge_duplicates()
    labels = task_counts.labels

    is_unchosen = np.bincount(counts.item, counts.choice_count, len(labels)) == 0
    unnested_items = frozenset(np.flatnonzero(is_unchosen).tolist())
    if unnested_items:
        notes.append(
            f"Nobody chose {format_values(data.tasks.alts[is_unchosen])}, so they are in no nest."
        )
    if data.tasks.roles.outside is not None:
        unnested_items |= {0}

    fit_tree: TreeFitter
    if utility is None:
        counts = counts.select_cells(~is_unchosen[counts.item]).merge_duplicates()
        if len(counts.offsets) - 1 < 2:
            message = (
                f"{_NO_EVIDENCE_MESSAGE} If attributes vary, search the nestings by likelihood: "
                "pass a utility, as in learn_tree(data, 'alt + price')."
            )
            if is_unchosen.any():
                message += " Alternatives that nobody chose do not count."
            raise ValueError(message)
        _validate_search_size(counts, MAX_ALTERNATIVES)

        varying_names = preprocessing.split_alternative_attributes(data)[1]
        notes += preprocessing.describe_ignored_columns(
            varying_names, "Pass a utility to control for them."
        )
        notes.insert(0, preprocessing.NOT_RANDOMIZED_NOTE)
        fit_tree = partial(fit_tree_to_counts, counts)
        flat_tree = fit_tree_to_counts(counts, frozenset(), None)
    else:
        if len(counts.offsets) - 1 < 2:
            first_note = (
                f"{_NO_EVIDENCE_MESSAGE} The nests are identified only by the attributes, so they "
                "depend on a correctly specified utility."
            )
        else:
            first_note = preprocessing.NOT_RANDOMIZED_NOTE
        notes.insert(0, first_note)

        counts = task_counts  # tasks with the same choice set can differ in their attributes
        _validate_search_size(counts, MAX_ALTERNATIVES_WITH_UTILITY)
        fit_tree = partial(_fit_nested_logit, data, utility)
        flat_tree = _fit_model(data, MNL(utility), frozenset())
        if not {"alt", data.tasks.roles.alt} & set(get_name_tokens(utility)):
            notes.append("A nest can substitute for a missing constant. Add 'alt' to the utility.")

    has_zero_ratios = False
    with limit_blas_threads():
        best_tree = search_nest_tree(counts, flat_tree, fit_tree, alpha, unnested_items)
        nests = best_tree.nest_set
        if utility is None and nests:
            restricted_tree = fit_tree_to_counts(counts, nests, best_tree, has_zero_ratios=True)
            statistic = 2 * (best_tree.loglik - restricted_tree.loglik)
            has_zero_ratios = bool(stats.chi2.sf(statistic, len(nests)) > alpha)

    root, nest_names = label_tree(nests, labels)
    ratios = pd.Series(
        {name: best_tree.ratios[nest] for nest, name in nest_names.items()}, dtype=float
    )
    return LearnedTree(
        root=root,
        utility=utility or "alt",
        ratios=ratios,
        loglik=best_tree.loglik,
        flat_loglik=flat_tree.loglik,
        charge=compute_nest_penalty(alpha, len(labels)),
        tight=has_zero_ratios,
        notes=tuple(notes),
    )


def _validate_search_size(counts: ChoiceSetCounts, max_alternatives: int) -> None:
    """Raise if the search would exceed its limits on the alternatives or the choice sets."""
    alternative_count = len(counts.labels)
    if alternative_count > max_alternatives:
        raise ValueError(
            f"The data have {alternative_count:,} alternatives, and this search takes at most "
            f"{max_alternatives}. Merge similar ones, or keep the most chosen."
        )

    set_sizes = np.diff(counts.offsets)
    size_ratio = max(
        alternative_count * set_sizes.sum() / MAX_ALTERNATIVES_TIMES_CELLS,
        set_sizes @ set_sizes / MAX_CELL_PAIRS,
    )
    if size_ratio > 1:
        raise ValueError(
            f"{len(set_sizes):,} choice sets of {alternative_count} alternatives are "
            f"{size_ratio:.1f} times the limit of this search. Learn the tree on a part of the "
            "tasks, from data.split."
        )


def _fit_nested_logit(
    data: ChoiceData, utility: str, nests: NestSet, neighbor: FittedTree
) -> FittedTree | None:
    """Fit a `NestedLogit` with these `nests`, or return None if it is not identified.

    `neighbor` is required by `TreeFitter`, and is unused.
    """
    root = label_tree(nests, data.tasks.alts.tolist())[0]
    model = NestedLogit(utility, NestTree(root).nests)
    with warnings.catch_warnings():  # the MNL fit has already issued the warnings about the data
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", SeparationWarning)
        try:
            return _fit_model(data, model, nests)
        except ValueError as error:
            if "cannot be identified" not in str(error):
                raise
            return None


def _fit_model(data: ChoiceData, model: MNL | NestedLogit, nests: NestSet) -> FittedTree:
    """Estimate `model`, whose nests are `nests`, and convert its dissimilarities to ratios."""
    estimate = model.estimate(data)
    labels = data.tasks.alts.tolist()
    nest_names = label_tree(nests, labels)[1]
    dissimilarity = {
        nest: float(estimate.params["dissimilarity"].sel(nest=name))
        for nest, name in nest_names.items()
    }
    ratios = {
        child: dissimilarity[child] / dissimilarity.get(parent, 1.0)
        for parent, children in build_child_map(nests, len(labels)).items()
        for child in children
        if child in dissimilarity
    }
    return FittedTree(nests, estimate.loglik, ratios, estimate._compute_predictions(data, "new")[1])
