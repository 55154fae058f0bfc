"""Benson, Kumar and Tomkins's tests that a pair's odds are the same in every choice set."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.read_table import TableLike
from choicezoo.iia import filters, preprocessing
from choicezoo.iia.choice_set_counts import ChoiceSetCounts, PairCounts
from choicezoo.iia.exact_tests import compute_fisher_p_values, compute_permutation_p_values
from choicezoo.iia.results import IIATests
from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray, RandomSeed
from choicezoo.utils.validation import validate_integer, validate_probability

type PairwiseMethod = Literal["sb", "msb", "amsb", "csb"]
type ResultColumns = dict[str, Any]

METHODS = get_args(PairwiseMethod.__value__)
MAX_TESTS = 10_000_000

_MIN_EXPECTED_COUNT = 5  # for the chi-squared approximation
_COUNT_TOLERANCE = 1e-9
_ATTRIBUTE_TEST_CALL = "cz.iia.hausman_mcfadden(data, utility)"
_REMEDY = (
    "Next, find nests with cz.iia.learn_tree(data) and fit NestedLogit. Heterogeneous preferences "
    "also violate IIA in the aggregate, so compare it with MixedLogit or LatentClass if each "
    "person made many choices."
)


def test(
    data: ChoiceData,
    method: PairwiseMethod = "sb",
    *,
    alpha: float = 0.05,
    position: str | None = None,
    discard: filters.DiscardRule | None = None,
    items: TableLike | None = None,
    exact: bool | None = None,
    min_tasks: int = 1,
    min_slates: int = 2,
    one_per_person: bool = False,
    random_seed: RandomSeed = 0,
) -> IIATests:
    """Test whether the share of i among the choices of i or j depends on the choice set.

    The tests use only the choice counts of each slate (choice set), so they need choice sets that
    vary and recur. If only the attributes vary, use ``hausman_mcfadden``.

    Parameters
    ----------
    data : ChoiceData
        Choices among three or more alternatives. Only first choices are used, and any weights must
        be integer frequencies.
    method : {"sb", "msb", "amsb", "csb"}, default "sb"
        The comparison to make for each pair of alternatives.

        - ``"sb"``: one Pearson chi-squared test across all the pair's choice sets.
        - ``"msb"``: one test of each choice set against all the others pooled.
        - ``"amsb"``: the smallest ``"msb"`` p-value times the number of choice sets.
        - ``"csb"``: one test for every two choice sets.
    alpha : float, default 0.05
        The significance level.
    position : str, default None
        A column with the position at which each alternative was shown. With it, the items that are
        compared are (alternative, position) tuples.
    discard : callable, default None
        A rule such as ``shares_tag``, ``close_in`` or ``nearby``. It is called as
        ``discard(i, j, k)`` with three aligned DataFrames of attributes, and returns True where the
        third alternative k excludes a choice set for the pair (i, j). It is evaluated with the pair
        in both orders, and can read the columns of ``data`` that are constant for each alternative.
    items : DataFrame or path, default None
        A table of further attributes for ``discard``, with one row per alternative.
    exact : bool, default None
        Whether to use exact tests, conditional on the margins of each table. By default, a test is
        exact if an expected count is below 5, and ``"amsb"`` is always exact.
    min_tasks : int, default 1
        The minimum number of tasks for a choice set to be used.
    min_slates : int, default 2
        The minimum number of choice sets for a pair to be tested.
    one_per_person : bool, default False
        Whether to use one randomly drawn choice per person, so that the choices are independent.
    random_seed : int or numpy.random.Generator, default 0
        The seed for ``one_per_person`` and for the Monte Carlo exact tests of ``"sb"``.

    Returns
    -------
    IIATests
        A DataFrame with one row per test. Every method gives the columns ``i``, ``j``, ``choices``
        (of i or j), ``share`` (of i), ``statistic``, ``exact``, ``p_value``, ``p_adjusted`` and
        ``reject``. The other columns are:

        - ``"sb"``: ``slates`` (the number of choice sets) and ``df``.
        - ``"msb"``: ``slate``, ``other_choices`` and ``other_share``.
        - ``"amsb"``: ``slates``, and the ``slate`` with the smallest p-value.
        - ``"csb"``: ``slate``, ``other``, ``other_choices`` and ``other_share``.

    Raises
    ------
    ValueError
        If the data are binary choices or have survey weights, if every task has the same choice
        set, or if no pair can be tested.

    References
    ----------
    Benson, A. R., Kumar, R. and Tomkins, A. (2016). On the relevance of irrelevant alternatives.

    Examples
    --------
    >>> import choicezoo as cz
    >>> data = cz.datasets.nine_items(tasks=8100, random_seed=0)
    >>> result = cz.iia.test(data, method="sb")
    >>> len(result), result.rejected
    (36, True)
    """
    if method not in METHODS:
        error = make_unknown_name_error("method", method, METHODS, "method=")
        raise ValueError(f"{error} With attributes, call cz.iia.hausman_mcfadden or small_hsiao.")
    alpha = validate_probability("alpha", alpha)
    rng = np.random.default_rng(random_seed)
    validate_integer("min_tasks", min_tasks, 1)
    validate_integer("min_slates", min_slates, 2)
    if exact not in (None, True, False):
        raise ValueError(f"exact= must be True, False or None, not {exact!r}.")
    if discard is not None and not callable(discard):
        raise TypeError("discard= takes a rule on (i, j, k), such as cz.iia.shares_tag('cuisine').")
    if items is not None and discard is None:
        raise ValueError("items= only supplies attributes to discard=. Pass a rule, or omit it.")

    data, notes = preprocessing.prepare_first_choices(data, one_per_person, rng)
    counts = ChoiceSetCounts.from_tasks(data, position).merge_duplicates()
    if len(counts.offsets) - 1 < 2:
        raise ValueError(
            "Every task offers the same choice set, so the choice sets hold no evidence on IIA. If "
            f"attributes vary, use {_ATTRIBUTE_TEST_CALL}."
        )
    fixed_attributes, varying_names = preprocessing.split_alternative_attributes(data)
    ignored_names = [name for name in varying_names if name != position]
    notes = [
        preprocessing.NOT_RANDOMIZED_NOTE,
        *notes,
        *preprocessing.describe_ignored_columns(ignored_names, f"See {_ATTRIBUTE_TEST_CALL}."),
    ]

    is_rare = counts.total_choices < min_tasks
    exclusions = {f"slates with fewer than {min_tasks} tasks": int(is_rare.sum())}
    counts = counts.select_cells(~is_rare[offsets_to_group_indices(counts.offsets)])

    pairs = counts.count_pairs()
    item_count = len(counts.labels)
    pair_count = len(pairs.find_pair_offsets()) - 1
    unobserved_count = item_count * (item_count - 1) // 2 - pair_count
    exclusions["pairs never offered together, or never chosen then"] = unobserved_count

    if discard is not None:
        attributes = filters.build_attribute_table(data, fixed_attributes, items)
        has_outside_option = data.tasks.roles.outside is not None
        is_discarded = filters.find_discarded_rows(
            discard, counts, pairs, attributes, varying_names, has_outside_option
        )
        pairs = pairs.select_rows(~is_discarded)
        remaining_count = len(pairs.find_pair_offsets()) - 1
        exclusions["slates discarded, counted once for each pair"] = int(is_discarded.sum())
        exclusions["pairs with every slate discarded"] = pair_count - remaining_count
    pairs = _select_testable_pairs(pairs, min_slates, exclusions)

    tables = _ContingencyTables(counts, pairs, pairs.find_pair_offsets(), exact, rng, exclusions)
    run_tests = {
        "sb": tables.run_sb_tests,
        "msb": tables.run_msb_tests,
        "amsb": tables.run_amsb_tests,
        "csb": tables.run_csb_tests,
    }[method]
    result = IIATests.from_tests(run_tests(), alpha, _REMEDY, notes, exclusions)
    if result["exact"].mean() > 0.5 and method != "amsb":
        result.notes += ("Most tests are exact, and exact tests are conservative on small counts.",)
    return result


test.__test__ = False  # type: ignore[attr-defined]  # stops pytest from collecting it when imported


def rates(
    data: ChoiceData, methods: Iterable[PairwiseMethod] = METHODS, **options: Any
) -> pd.DataFrame:
    """Compute the share of pairwise IIA tests that reject, for each method.

    Parameters
    ----------
    data : ChoiceData
        Choices among three or more alternatives.
    methods : str or iterable of str, default ("sb", "msb", "amsb", "csb")
        The methods of ``cz.iia.test`` to run.
    **options
        Keyword arguments for ``cz.iia.test``.

    Returns
    -------
    pandas.DataFrame
        One row per method. The columns are the numbers of ``tests``, of ``exact`` tests and of
        ``rejections``, the rejection ``rate``, whether IIA is ``rejected`` after the adjustment for
        multiple testing, and the number of untested pairs, ``pairs_left_out``.

    Examples
    --------
    >>> import choicezoo as cz
    >>> data = cz.datasets.nine_items(tasks=8100, random_seed=0)
    >>> cz.iia.rates(data, ["sb", "amsb"])["tests"].to_dict()
    {'sb': 36, 'amsb': 36}
    """
    rows = {}
    for method in [methods] if isinstance(methods, str) else methods:
        result = test(data, method, **options)  # type: ignore[arg-type]
        rows[method] = {
            "tests": len(result),
            "exact": int(result["exact"].sum()),
            "rejections": int(result["reject"].sum()),
            "rate": result.rate,
            "rejected": result.rejected,
            "pairs_left_out": int(result.left_out.filter(regex="^pairs").sum()),
        }
    return pd.DataFrame.from_dict(rows, "index").rename_axis("method")


def _select_testable_pairs(
    pairs: PairCounts, min_slates: int, exclusions: dict[str, int]
) -> PairCounts:
    """Drop the pairs that cannot be tested, and record their numbers in `exclusions`.

    The criteria depend only on the margins of a pair's table, so they do not bias its test.
    """
    offsets = pairs.find_pair_offsets()
    pair_index = offsets_to_group_indices(offsets)
    set_counts = np.diff(offsets)
    wins = np.bincount(pair_index, pairs.wins)
    trials = np.bincount(pair_index, pairs.trials)

    criteria = {
        f"pairs chosen from fewer than {min_slates} slates": set_counts < min_slates,
        "pairs in which the same one always won": (wins == 0) | (wins == trials),
        "pairs never chosen twice from one slate": trials == set_counts,
    }
    is_testable = np.ones(len(set_counts), bool)
    for reason, is_excluded in criteria.items():
        exclusions[reason] = int((is_testable & is_excluded).sum())
        is_testable &= ~is_excluded

    if not is_testable.any():
        reasons = "; ".join(
            f"{reason}: {excluded_count:,}"
            for reason, excluded_count in exclusions.items()
            if excluded_count
        )
        raise ValueError(
            f"No pair is left to test ({reasons}). These tests need choice sets that recur. Relax "
            f"any filter, or use cz.iia.learn_tree(data) or {_ATTRIBUTE_TEST_CALL}, which do not."
        )
    return pairs.select_rows(is_testable[pair_index])


@dataclass(frozen=True, eq=False)
class _ContingencyTables:
    """Each pair's table of two items by choice sets. Each `run_` method returns result columns.

    Attributes
    ----------
    counts
        The choice sets, for their labels.
    pairs
        The columns of all the tables, one per row.
    pair_offsets
        Shape (pair + 1,): each pair's first row in `pairs`.
    exact
        The `exact` argument of `test`.
    rng
        The generator for Monte Carlo tests.
    exclusions
        The numbers of untested cases by reason. `run_csb_tests` adds to it.
    """

    counts: ChoiceSetCounts
    pairs: PairCounts
    pair_offsets: IntArray
    exact: bool | None
    rng: np.random.Generator
    exclusions: dict[str, int]

    def _compute_totals(self) -> tuple[IntArray, IntArray]:
        """Return each pair's wins and trials, summed over its choice sets."""
        wins = np.add.reduceat(self.pairs.wins, self.pair_offsets[:-1])
        trials = np.add.reduceat(self.pairs.trials, self.pair_offsets[:-1])
        return wins, trials

    def _get_label_columns(self, rows: IntArray | slice) -> ResultColumns:
        return {
            "i": self.counts.get_item_labels(self.pairs.i[rows]),
            "j": self.counts.get_item_labels(self.pairs.j[rows]),
        }

    def _summarize_pairs(self) -> ResultColumns:
        wins, trials = self._compute_totals()
        summary = {"slates": np.diff(self.pair_offsets), "choices": trials, "share": wins / trials}
        return self._get_label_columns(self.pair_offsets[:-1]) | summary

    def run_sb_tests(self) -> ResultColumns:
        """Run Pearson's test of homogeneity on each pair's entire table."""
        columns = self._summarize_pairs()
        pair_index = offsets_to_group_indices(self.pair_offsets)
        wins = self.pairs.wins
        trials = self.pairs.trials
        share = columns["share"]
        df = columns["slates"] - 1

        statistic = np.bincount(pair_index, (wins - trials * share[pair_index]) ** 2 / trials) / (
            share * (1 - share)
        )
        p_values = chdtrc(df, statistic)

        min_trials = np.minimum.reduceat(trials, self.pair_offsets[:-1])
        is_exact = _needs_exact_test(min_trials * np.minimum(share, 1 - share), self.exact)
        exact_offsets, exact_rows = concatenate_ranges(self.pair_offsets, np.flatnonzero(is_exact))
        p_values[is_exact] = compute_permutation_p_values(
            wins[exact_rows], trials[exact_rows], exact_offsets, self.rng
        )
        return columns | {"statistic": statistic, "df": df, "exact": is_exact, "p_value": p_values}

    def _compare_with_other_sets(self, exact: bool | None) -> ResultColumns:
        """Test each row against all the other rows of its pair, pooled."""
        pooled_wins, pooled_trials = (
            totals[offsets_to_group_indices(self.pair_offsets)] for totals in self._compute_totals()
        )
        return _run_two_sample_tests(
            self.pairs.wins, self.pairs.trials, pooled_wins, pooled_trials, exact
        )

    def run_msb_tests(self) -> ResultColumns:
        """Test each choice set of each pair against the pair's other choice sets."""
        _validate_test_count(len(self.pairs.i), "msb")
        set_labels = {"slate": self.counts.get_choice_set_labels(self.pairs.choice_set)}
        return (
            self._get_label_columns(slice(None))
            | set_labels
            | self._compare_with_other_sets(self.exact)
        )

    def run_amsb_tests(self) -> ResultColumns:
        """Apply a Bonferroni correction to each pair's smallest "msb" p-value.

        The tests are exact by default, because the correction depends on the far tail, where the
        chi-squared approximation is poor even for large counts.
        """
        row_tests = self._compare_with_other_sets(self.exact is None or self.exact)
        columns = self._summarize_pairs()
        order = np.lexsort((row_tests["p_value"], offsets_to_group_indices(self.pair_offsets)))
        min_p_rows = order[self.pair_offsets[:-1]]
        return columns | {
            "slate": self.counts.get_choice_set_labels(self.pairs.choice_set[min_p_rows]),
            "statistic": row_tests["statistic"][min_p_rows],
            "exact": row_tests["exact"][min_p_rows],
            "p_value": np.minimum(row_tests["p_value"][min_p_rows] * columns["slates"], 1),
        }

    def run_csb_tests(self) -> ResultColumns:
        """Test every two choice sets of each pair against each other."""
        choice_set = self.pairs.choice_set
        wins = self.pairs.wins
        trials = self.pairs.trials

        # Match each row with every later row of the same pair.
        rows = np.arange(len(self.pairs.i))
        later_row_counts = (
            self.pair_offsets[1:][offsets_to_group_indices(self.pair_offsets)] - rows - 1
        )
        _validate_test_count(int(later_row_counts.sum()), "csb")
        test_offsets = sizes_to_offsets(later_row_counts)
        first_rows = offsets_to_group_indices(test_offsets)
        second_rows = first_rows + 1 + np.arange(len(first_rows)) - test_offsets[first_rows]

        pooled_wins = wins[first_rows] + wins[second_rows]
        pooled_trials = trials[first_rows] + trials[second_rows]
        is_testable = (pooled_wins > 0) & (pooled_wins < pooled_trials)
        self.exclusions["comparisons in which the same one always won"] = int((~is_testable).sum())
        first_rows = first_rows[is_testable]
        second_rows = second_rows[is_testable]

        labels = self._get_label_columns(first_rows) | {
            "slate": self.counts.get_choice_set_labels(choice_set[first_rows]),
            "other": self.counts.get_choice_set_labels(choice_set[second_rows]),
        }
        return labels | _run_two_sample_tests(
            wins[first_rows],
            trials[first_rows],
            pooled_wins[is_testable],
            pooled_trials[is_testable],
            self.exact,
        )


def _run_two_sample_tests(
    wins: IntArray,
    trials: IntArray,
    pooled_wins: IntArray,
    pooled_trials: IntArray,
    exact: bool | None,
) -> ResultColumns:
    """Test each sample's share against that of the remainder of its pool, which includes it."""
    other_trials = pooled_trials - trials
    pooled_share = pooled_wins / pooled_trials
    share = wins / trials
    other_share = (pooled_wins - wins) / other_trials
    statistic = (share - other_share) ** 2 / (
        pooled_share * (1 - pooled_share) * (1 / trials + 1 / other_trials)
    )

    is_exact = _needs_exact_test(
        np.minimum(trials, other_trials) * np.minimum(pooled_share, 1 - pooled_share), exact
    )
    p_values = np.empty(len(wins))
    p_values[~is_exact] = chdtrc(1, statistic[~is_exact])
    p_values[is_exact] = compute_fisher_p_values(
        wins[is_exact], trials[is_exact], pooled_wins[is_exact], pooled_trials[is_exact]
    )
    return {
        "choices": trials,
        "share": share,
        "other_choices": other_trials,
        "other_share": other_share,
        "statistic": statistic,
        "exact": is_exact,
        "p_value": p_values,
    }


def _needs_exact_test(min_expected_count: FloatArray, exact: bool | None) -> BoolArray:
    """Return `exact` for every table or, if it is None, whether an expected count is too small."""
    if exact is None:
        return min_expected_count < _MIN_EXPECTED_COUNT - _COUNT_TOLERANCE
    return np.full(len(min_expected_count), exact, bool)


def _validate_test_count(test_count: int, method: str) -> None:
    if test_count > MAX_TESTS:
        raise ValueError(
            f"Method {method!r} would make {test_count:,} tests, and the limit is {MAX_TESTS:,}. "
            "Raise min_tasks= to leave out rare choice sets, or use 'sb' or 'amsb'."
        )
