"""Choose the number of tastes or segments by out-of-sample predictive score."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from choicezoo.analysis.sweep import format_failure, get_job_options
from choicezoo.cross_validation.leakage import choose_holdout_unit
from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.diagnostics.convergence import get_failed_checks
from choicezoo.models.validation import warn_of_item_popularity
from choicezoo.results.reliability import ConvergenceGrade, assess_reliability
from choicezoo.results.result import Result
from choicezoo.utils.executors import ExecutorLike, reissue_warnings, try_map_jobs
from choicezoo.utils.typing import FloatArray, RandomSeed
from choicezoo.utils.validation import validate_integer
from choicezoo.utils.warnings import ConvergenceWarning, ItemPopularityWarning

# A count ties with the best if its score difference is within either of these limits.
_MAX_TIE_STANDARD_ERRORS = 2.0
_MAX_TIE_LOGLIK_DIFFERENCE = 4.0
_MIN_PERSONS_FOR_CLUSTERED_SE = 10  # with fewer, the between-person variance is too noisy
_DEFAULT_TEST_FRACTION = 0.2
_UNRELIABLE_LOO_NOTE = "LOO is still unreliable after its refits. Use by='holdout'."


@dataclass(frozen=True, eq=False, repr=False)
class CountChoice:
    """Results of ``choose_count``, with a score for each number of tastes or segments.

    A count whose fit did not converge has no score.

    Attributes
    ----------
    table : pandas.DataFrame
        One row per count. The columns are the score (``loglik`` or ``elpd``), its ``difference``
        from the best score, the standard error ``se`` of that difference, further metrics, the
        number of redundant components ``surplus``, and ``status``.
    results : dict of int to Fit or Estimate
        Result of each count that did not fail. With ``by="holdout"``, these exclude the test data.
    best : int or None
        Count with the highest score, or None if no count has a score.
    recommended : int or None
        Smallest count whose score is within two standard errors of the best, or within 4 of it.
        None if no count has a score.
    notes : dict of int to list of str
        Failure messages and diagnostic notes, by count.
    """

    table: pd.DataFrame
    results: dict[int, Result]
    best: int | None
    recommended: int | None
    notes: dict[int, list[str]]

    @property
    def model(self) -> Any:
        """The model with the recommended count, ready to be fitted to all the data."""
        if self.recommended is None:
            raise ValueError(self.verdict)
        return self.results[self.recommended].model

    @property
    def verdict(self) -> str:
        """The recommended count, with its reason and caveats, as text."""
        field_name = self.table.index.name
        if self.recommended is None:
            return f"No number of {field_name} is recommended, since no fit converged. Read notes."

        has_score = self.table["difference"].notna()
        scored_counts = self.table.index[has_score]
        if self.recommended != self.best:
            reason = f"It is the smallest count within error of the best score, at {self.best}."
        elif len(scored_counts) > 1:
            reason = "It scores best."
        else:
            reason = "It is the only count with a score."

        sentences = [f"Use {field_name}={self.recommended}.", reason]
        if self.recommended == scored_counts.max():
            sentences.append("No larger count was scored, so more may be better.")
        if self.recommended == scored_counts.min() > 1:
            sentences.append("No smaller count was scored, so fewer may suffice.")
        if not has_score.all():
            unscored_counts = ", ".join(map(str, self.table.index[~has_score]))
            sentences.append(
                f"This is provisional, since {field_name}={unscored_counts} could not be scored."
            )
        status = self.table["status"][self.recommended]
        if status in ("surplus", "doubtful"):
            sentences.append(f"Its status is {status!r}, so read its notes first.")
        return " ".join(sentences)

    def __repr__(self) -> str:
        field_name = self.table.index.name
        note_lines = [
            f"{field_name}={component_count}: {note}"
            for component_count, notes in self.notes.items()
            for note in notes
        ]
        formatters = dict.fromkeys(self.table.columns[:3], "{:.1f}".format)
        table = self.table.to_string(formatters=formatters, float_format="{:.4g}".format)
        return "\n".join([table, self.verdict, *note_lines])


class _Trial(NamedTuple):
    """The result and the score of one count."""

    result: Result
    pointwise_scores: FloatArray | None  # independent terms of the score, or None if not converged
    columns: dict[str, float]  # further columns of the table
    notes: list[str]
    grade: ConvergenceGrade = ConvergenceGrade.CONVERGED


def choose_count(
    model: Any,
    data: ChoiceData,
    counts: Iterable[int] = range(1, 7),
    *,
    by: Literal["holdout", "loo"] = "holdout",
    test: float | ChoiceData | None = None,
    executor: ExecutorLike = None,
    random_seed: RandomSeed = None,
    **options: Any,
) -> CountChoice:
    """Choose the number of tastes or segments by out-of-sample predictive score.

    The recommendation is the smallest count whose score is within error of the best. If a column
    depends on earlier choices, entire persons are held out instead of tasks. A count that fails is
    reported in a warning, and the other counts are kept. If every count fails, the first exception
    is raised.

    Parameters
    ----------
    model : MultiTaste or LatentClass
        Model to evaluate. Its number of tastes or segments is replaced by each of ``counts``, and
        its other arguments are kept, except that a count of 1 drops ``membership``.
    data : ChoiceData
        Choice tasks with observed choices.
    counts : iterable of int, default range(1, 7)
        Two or more numbers of tastes or segments to compare.
    by : {"holdout", "loo"}, default "holdout"
        Scoring method. ``"holdout"`` scores a point estimate by its log-likelihood on ``test``.
        ``"loo"`` samples each posterior on all the data and scores it by leave-one-out
        cross-validation, which takes far longer.
    test : float or ChoiceData, optional
        With ``by="holdout"``, the fraction of each person's tasks to hold out, or separate test
        data. The default is 0.2.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Executor on which the counts run, one job each. By default they run in this process.
    random_seed : int or numpy.random.Generator, optional
        Seed of the split and of the estimation.
    **options
        Further arguments of ``estimate`` for ``by="holdout"``, or of ``fit`` for ``by="loo"``.

    Returns
    -------
    CountChoice
        The recommended count and model, and the score and result of each count.

    Warns
    -----
    ItemPopularityWarning
        If the utility needs item effects, without which the score favors too many components.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> model = cz.LatentClass("alt + time + cost", segments=2)
    >>> choice = cz.choose_count(model, data, counts=[1, 2], random_seed=0)
    >>> choice.table.index.tolist()
    [1, 2]
    """
    field_name = _get_count_field_name(model)
    counts = _validate_counts(counts)
    rng = np.random.default_rng(random_seed)
    train_data, test_data = _split_data(model, data, by, test, rng)

    warn_of_item_popularity(model._create_problem(train_data, for_estimation=False))

    # All counts share one integer seed, so that no result depends on the other counts.
    options["random_seed"] = int(rng.integers(2**32))
    how = "fit" if test_data is None else "estimate"
    options = get_job_options(how, options, quiet=executor is not None)

    def evaluate_count(component_count: int) -> _Trial:
        # A single component has no membership to explain.
        overrides = {"membership": None} if component_count == 1 else {}
        candidate = replace(model, **{field_name: component_count}, **overrides)
        return _run_trial(candidate, train_data, test_data, options)

    jobs = dict(zip(counts, try_map_jobs(evaluate_count, counts, executor), strict=True))
    trials = {
        component_count: job.value for component_count, job in jobs.items() if job.value is not None
    }
    errors = {
        component_count: job.error for component_count, job in jobs.items() if job.error is not None
    }
    reissue_warnings(warning for job in jobs.values() for warning in job.warnings)
    if not trials:
        raise errors[counts[0]]

    table = _build_score_table(trials, "loglik" if by == "holdout" else "elpd")
    table = table.reindex(pd.Index(counts, name=field_name))
    table["status"] = [_get_status(trials.get(component_count)) for component_count in counts]

    tie_tolerance = np.maximum(_MAX_TIE_STANDARD_ERRORS * table["se"], _MAX_TIE_LOGLIK_DIFFERENCE)
    is_tied = -table["difference"] <= tie_tolerance
    best = int(table["difference"].idxmax()) if is_tied.any() else None
    recommended = int(is_tied.idxmax()) if is_tied.any() else None

    unscored_counts = table.index[table["difference"].isna()]
    notes = {
        component_count: trial.notes for component_count, trial in trials.items() if trial.notes
    }
    notes |= {component_count: [format_failure(error)] for component_count, error in errors.items()}
    for component_count in sorted(notes):
        if component_count == recommended or component_count in unscored_counts:
            category = UserWarning if component_count in errors else ConvergenceWarning
            message = f"{field_name}={component_count}: {' '.join(notes[component_count])}"
            warnings.warn(message, category, stacklevel=2)

    results = {component_count: trial.result for component_count, trial in trials.items()}
    return CountChoice(table, results, best, recommended, dict(sorted(notes.items())))


def _get_count_field_name(model: Any) -> str:
    """Return the constructor field that holds the count: "segments" or "tastes"."""
    if isinstance(model, type) or not hasattr(model, "estimate"):
        actual = model.__name__ if isinstance(model, type) else "a " + type(model).__name__
        raise TypeError(
            "choose_count takes a model with any count, such as MultiTaste(utility, tastes=2), "
            f"not {actual}."
        )

    if model.component_dim is None:
        raise ValueError(
            f"{type(model).__name__} has no tastes or segments to count. Pass a MultiTaste or a "
            "LatentClass."
        )
    return f"{model.component_dim}s"


def _validate_counts(counts: Iterable[int]) -> list[int]:
    """Return the distinct values of `counts` in ascending order, or raise if they are invalid."""
    values = list(counts) if isinstance(counts, Iterable) else []
    for value in values:
        validate_integer("Each of counts", value, 1)
    if len(set(values)) < 2:
        raise ValueError(f"counts= needs two or more numbers, such as range(1, 6), not {counts!r}.")
    return sorted({int(value) for value in values})


def _split_data(
    model: Any, data: ChoiceData, by: str, test: float | ChoiceData | None, rng: np.random.Generator
) -> tuple[ChoiceData, ChoiceData | None]:
    """Return the training data and the test data, which is None for `by="loo"`."""
    if by not in ("holdout", "loo"):
        raise ValueError(f"by must be 'holdout' or 'loo', not {by!r}.")
    validate_choice_data(data)

    if by == "loo":
        if test is not None:
            raise ValueError("by='loo' uses no test data. Omit test=, or use by='holdout'.")
        return data, None

    if test is None or isinstance(test, int | float | np.floating):
        unit = choose_holdout_unit([model._create_problem(data, for_estimation=False)])
        test_fraction = _DEFAULT_TEST_FRACTION if test is None else test
        return data.split(test_fraction, unit, random_seed=rng)
    if not isinstance(test, ChoiceData) or test.tasks.chosen is None:
        raise ValueError("test= must be a fraction to hold out, or a ChoiceData with choices.")
    return data, test


def _run_trial(
    model: Any, train_data: ChoiceData, test_data: ChoiceData | None, options: dict[str, Any]
) -> _Trial:
    """Estimate `model` and score it on `test_data`, or without those fit it and score it by LOO."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the notes report these, by count
        warnings.simplefilter("ignore", ItemPopularityWarning)  # issued once, before the fits
        fit_model = model.fit if test_data is None else model.estimate
        result = fit_model(train_data, **options)

    grade = ConvergenceGrade.CONVERGED
    if test_data is None:
        if result.partial:
            raise KeyboardInterrupt
        grade = assess_reliability(result).grade
        pointwise_scores, columns, notes = _score_by_loo(result, grade)
    else:
        pointwise_scores, columns, notes = _score_by_holdout(result, test_data)
    if pointwise_scores is not None and not np.isfinite(pointwise_scores).all():
        raise ValueError("Some choices have no finite score. Try another seed.")

    notes = [*result.redundant_components, *notes]
    columns = columns | {"surplus": len(result.redundant_components)}
    return _Trial(result, pointwise_scores, columns, notes, grade)


def _score_by_holdout(
    estimate: Any, test_data: ChoiceData
) -> tuple[FloatArray, dict[str, float], list[str]]:
    """Return the pointwise held-out log-likelihood, the other metrics, and the notes.

    A person's tasks share that person's fitted values, so their scores are summed by person.
    """
    design, _, task_loglik = estimate._compute_predictions(test_data, "known")
    pointwise_scores = design.weight * task_loglik
    if len(design.persons) >= _MIN_PERSONS_FOR_CLUSTERED_SE:
        pointwise_scores = np.bincount(design.person, pointwise_scores)

    metrics = estimate.score(test_data).drop("loglik").to_dict()
    return pointwise_scores, metrics, list(estimate.notes)


def _score_by_loo(
    fit: Any, grade: ConvergenceGrade
) -> tuple[FloatArray | None, dict[str, float], list[str]]:
    """Return the pointwise elpd (None if not converged), the LOO diagnostics, and the notes."""
    failed_checks = get_failed_checks(fit.diagnose()).drop("redundant_components", errors="ignore")
    notes = list(failed_checks["finding"] + " " + failed_checks["remedy"])
    if grade == ConvergenceGrade.NOT_CONVERGED:
        return None, {"p": np.nan, "high_pareto_k": np.nan}, notes

    loo = fit.loo(choose_holdout_unit([fit._problem]))
    high_k_fraction = 0.0  # leave-future-out refits every block, and uses no importance sampling
    if loo.kind == "loo":
        high_k_fraction = float((loo.influence_pareto_k > loo.good_k).mean())
    if loo.warning:
        notes.append(_UNRELIABLE_LOO_NOTE)
    return loo.elpd_i.to_numpy(), {"p": loo.p, "high_pareto_k": high_k_fraction}, notes


def _build_score_table(trials: dict[int, _Trial], score_name: str) -> pd.DataFrame:
    """Tabulate each trial's score, and its difference from the best with a standard error."""
    all_scores = [
        trial.pointwise_scores for trial in trials.values() if trial.pointwise_scores is not None
    ]
    rows = []
    for trial in trials.values():
        row = dict.fromkeys([score_name, "difference", "se"], np.nan)
        if trial.pointwise_scores is not None:
            differences = trial.pointwise_scores - max(all_scores, key=np.sum)
            se = np.sqrt(len(differences) * differences.var(ddof=1))
            score = float(trial.pointwise_scores.sum())
            row = {score_name: score, "difference": differences.sum(), "se": se}
        rows.append(row | trial.columns)
    return pd.DataFrame(rows, list(trials))


def _get_status(trial: _Trial | None) -> str:
    """Return the `status` column's value for a trial, which is None if it failed."""
    if trial is None:
        return "failed"
    if trial.grade == ConvergenceGrade.NOT_CONVERGED:
        return trial.grade.value
    if trial.columns["surplus"]:
        return "surplus"
    if trial.grade == ConvergenceGrade.MINOR_WARNINGS and _UNRELIABLE_LOO_NOTE not in trial.notes:
        return trial.grade.value
    return "doubtful" if trial.notes else "ok"
