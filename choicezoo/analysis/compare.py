"""Rank posterior fits by cross-validation."""

import warnings
from collections.abc import Mapping
from inspect import signature
from typing import Any

import arviz as az
import numpy as np
import pandas as pd

from choicezoo.cross_validation.pointwise_loglik import HoldoutUnit
from choicezoo.results.fit import DEFAULT_REFIT_COUNT, Fit
from choicezoo.results.reliability import ConvergenceGrade, FitReliability, assess_reliability
from choicezoo.utils.executors import ExecutorLike
from choicezoo.utils.warnings import ConvergenceWarning

_ARVIZ_COLUMNS = [
    "rank",
    "elpd_diff",
    "dse",
    "p_worse",
    "diag_diff",
    "diag_elpd",
    "p",
    "elpd",
    "se",
    "weight",
]


def compare(
    fits: Mapping[str, Fit],
    by: HoldoutUnit = "task",
    *,
    folds: int | None = None,
    refits: int | None = None,
    random_seed: int = 0,
    executor: ExecutorLike = None,
    **keywords: Any,
) -> pd.DataFrame:
    """Rank fits by their expected log predictive density (elpd), from the best down.

    The elpd is estimated by leave-one-out cross-validation, or by K-fold cross-validation if
    `folds` is given. A difference within twice its ``dse``, or under 4, is no evidence for either
    model.

    Parameters
    ----------
    fits : mapping of str to Fit
        Two or more fits to the same data, by name.
    by : {"task", "person"}, default "task"
        The unit to leave out. ``"task"`` scores another choice by a person in the data, and
        ``"person"`` scores all the choices of a new person.
    folds : int, optional
        Number of folds for K-fold cross-validation. By default LOO is used.
    refits : int, optional
        Maximum number of refits of each model for LOO. The default is 5. It cannot be combined
        with `folds`.
    random_seed : int, default 0
        Seed for K-fold cross-validation, which gives every model the same folds.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Where to run the refits. By default they run in this process.
    **keywords
        Passed to ``arviz.compare``.

    Returns
    -------
    pandas.DataFrame
        ArviZ's comparison table, with a row for each fit and these columns:

        - ``rank``: the position in the ranking, from the best.
        - ``elpd``, ``se``: the elpd, where higher is better, and its standard error.
        - ``elpd_diff``, ``dse``: the difference from the best fit, and its standard error.
        - ``p_worse``: the probability that the fit predicts worse than the best one.
        - ``p``: the effective number of parameters.
        - ``weight``: the model weight, by default from stacking.
        - ``diag_diff``: ArviZ's diagnostic for the difference.
        - ``diag_elpd``: empty if the elpd is reliable. Otherwise it lists the convergence grade,
          ``rough`` for unreliable cross-validation, or ``separation``.
        - ``r_hat``: the fit's largest R-hat.

        A fit with R-hat above 1.1, or with over 10% divergent draws, is not scored. It is listed
        last, with NaN for its rank and scores and a weight of 0.

    Raises
    ------
    TypeError
        If a value of `fits` is not a `Fit`.
    ValueError
        If there are fewer than two fits, they were fitted to different data, or both `folds` and
        `refits` are given.

    Warns
    -----
    ConvergenceWarning
        For each fit that is not scored.

    See Also
    --------
    Fit.loo : Leave-one-out cross-validation of one fit.
    Fit.kfold : K-fold cross-validation of one fit.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> models = {"constants": cz.MNL("alt"), "full": cz.MNL("alt + time + cost")}
    >>> fits = {
    ...     name: model.fit(data, random_seed=0, progressbar=False)
    ...     for name, model in models.items()
    ... }
    >>> list(cz.compare(fits).index)
    ['full', 'constants']
    """
    signature(az.compare).bind(fits, **keywords)  # reject an unknown keyword before any refit
    if folds is not None and refits is not None:
        raise ValueError(
            "refits= applies only to LOO, and folds= selects K-fold cross-validation. Omit one of "
            "them."
        )
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise ValueError("compare takes a dict of two or more fits by name.")
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise TypeError(f"{name!r} is a {type(fit).__name__}, but LOO needs a model's fit().")

    (first_name, first_fit), *other_items = fits.items()
    for name, fit in other_items:
        tasks = fit.data.tasks
        first_tasks = first_fit.data.tasks
        uses_persons = by == "person" or folds
        has_other_persons = uses_persons and not np.array_equal(tasks.person, first_tasks.person)
        if has_other_persons or not tasks.has_same_choices(first_tasks):
            raise ValueError(
                f"{name!r} and {first_name!r} were fitted to different data, so their LOO values "
                "are not comparable. Fit both to the same ChoiceData."
            )

    reliabilities = {name: assess_reliability(fit) for name, fit in fits.items()}
    unranked = {
        name: reliability
        for name, reliability in reliabilities.items()
        if not reliability.is_usable
    }
    reference_name = keywords.get("reference")
    if reference_name in unranked:
        raise ValueError(
            f"reference={reference_name!r} has no score ({unranked[reference_name]}). Name another."
        )

    refit_count = DEFAULT_REFIT_COUNT if refits is None else refits
    scores = {
        name: fit.loo(by, refits=refit_count, executor=executor)
        if folds is None
        else fit.kfold(by, folds=folds, random_seed=random_seed, executor=executor)
        for name, fit in fits.items()
        if name not in unranked
    }
    if scores:
        table = az.compare(scores, **{"round_to": "none"} | keywords)
    else:
        table = pd.DataFrame(columns=_ARVIZ_COLUMNS, dtype=float)
    table = table.reindex([*table.index, *unranked])
    table["weight"] = table["weight"].fillna(0)

    for column in ("diag_diff", "diag_elpd"):
        table[column] = table[column].astype("string").fillna("")
    for name, fit in fits.items():
        labels = [table.loc[name, "diag_elpd"]]  # ArviZ's count of high Pareto k values
        if not labels[0] and name in scores and scores[name].warning:
            labels = ["rough"]
        if reliabilities[name].grade != ConvergenceGrade.CONVERGED:
            labels.append(reliabilities[name].grade)
        if "separation" in fit.diagnose().index:
            labels.append("separation")
        table.loc[name, "diag_elpd"] = ", ".join(filter(None, labels))

    table["r_hat"] = [reliabilities[name].r_hat for name in table.index]
    failed_checks = {
        name: reliability.details
        for name, reliability in reliabilities.items()
        if reliability.details
    }
    table.attrs |= {"by": by, "folds": folds, "failed_checks": failed_checks}
    _warn_unranked_fits(unranked)
    return table


def _warn_unranked_fits(unranked: Mapping[str, FitReliability]) -> None:
    for name, reliability in unranked.items():
        warnings.warn(
            f"{name!r} did not converge ({reliability.details}), so it is not ranked and has no "
            "weight. Its diagnose() lists the remedies.",
            ConvergenceWarning,
            stacklevel=3,
        )
