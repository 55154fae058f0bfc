"""Tabulate the curves, item qualities and submodels of the geographic and repeat models."""

import re

import numpy as np
import pandas as pd

from choicezoo.analysis.validation import validate_result
from choicezoo.data.sampled.events import EventSource
from choicezoo.design.encoders.lookups import get_required_source
from choicezoo.postestimation.mixin import DEFAULT_DRAW_COUNT
from choicezoo.results.result import Result
from choicezoo.sequences.novelty import NoveltyModel
from choicezoo.sequences.timing import TimingModel
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.typing import FloatArray


def curves(result: Result, *, ci_prob: float = 0.89) -> pd.DataFrame:
    """Tabulate the log weight as a function of distance, rank, lag or elapsed time.

    Each curve is normalized to 0 at one reference value.

    Parameters
    ----------
    result : Fit or Estimate
        Result of a ``GeographicChoice`` or ``RepeatChoice`` model.
    ci_prob : float, default 0.89
        Probability of the intervals.

    Returns
    -------
    pandas.DataFrame
        The column ``log_weight`` and the bounds of its interval. The index levels are ``curve`` and
        ``at``, which is a value of the covariate or the upper edge of a bucket.

    Raises
    ------
    ValueError
        If the model has no curves.

    Examples
    --------
    >>> import choicezoo as cz
    >>> trips, venues = cz.datasets.dinners(trips=300, venues=30, random_seed=0)
    >>> data = cz.ChoiceData.from_trips(
    ...     trips, venue="venue", origin=("from_lat", "from_lon"), venues=venues
    ... )
    >>> table = cz.curves(cz.GeographicChoice(rank=None).estimate(data))
    >>> table.index.unique("curve").tolist()
    ['distance']
    """
    validate_result(result, "curves")
    parameter_draws = result._get_parameter_draws(DEFAULT_DRAW_COUNT, ci_prob)
    problem = result._problem
    curves_by_draw = [
        problem.model.compute_curves(problem, distribution)
        for distribution in parameter_draws.populations
    ]
    if not curves_by_draw[0]:
        raise ValueError("This model has no curves. GeographicChoice and RepeatChoice have them.")

    log_weights = np.array([np.hstack([*draw_curves.values()]) for draw_curves in curves_by_draw])
    index = pd.concat(curves_by_draw[0], names=["curve", "at"]).index
    columns = {
        "log_weight": parameter_draws.compute_mean(log_weights),
        **parameter_draws.compute_interval(log_weights),
    }
    table = pd.DataFrame(columns, index)
    table.attrs["ci_prob"] = ci_prob
    return table


def lognormal(result: Result, *, ci_prob: float = 0.89) -> pd.DataFrame:
    """Convert the coefficients of each lognormal curve to its ``mu`` and ``sigma``.

    A column ``x`` has a lognormal curve if its log and squared log are both terms. The weight is
    then ``exp(-(log(x) - mu) ** 2 / (2 * sigma ** 2)) / x``. This requires a negative coefficient
    on the squared log, so the values are NaN where that coefficient may be positive.

    Parameters
    ----------
    result : Fit or Estimate
        Result of a model with the terms ``np.log(x)`` and ``I(np.log(x) ** 2)``, such as
        ``GeographicChoice``.
    ci_prob : float, default 0.89
        Probability of the intervals.

    Returns
    -------
    pandas.DataFrame
        The column ``median`` and the bounds of its interval. The index levels are ``curve`` and
        ``parameter``, which is ``"mu"`` or ``"sigma"``.

    Raises
    ------
    ValueError
        If the model has no lognormal curve.
    """
    validate_result(result, "lognormal")
    parameter_draws = result._get_parameter_draws(DEFAULT_DRAW_COUNT, ci_prob)
    terms = result._problem.design.terms
    coef = np.array(
        [
            distribution.compute_utility_moments()[0].mean(axis=0)
            for distribution in parameter_draws.populations
        ]
    )

    rows: dict[tuple[str, str], FloatArray] = {}
    for term_index, term in enumerate(terms):
        log_match = re.fullmatch(r"np\.log\((.*)\)", term)
        squared_term = f"I({term} ** 2)"
        if log_match and squared_term in terms:
            column = log_match[1]
            squared_coef = coef[:, terms.index(squared_term)]
            variance = -0.5 / np.where(squared_coef < 0, squared_coef, np.nan)
            rows[column, "mu"] = variance * (coef[:, term_index] + 1)
            rows[column, "sigma"] = np.sqrt(variance)
    if not rows:
        raise ValueError("This model has no log-normal curve. See GeographicChoice.")

    values = np.transpose(list(rows.values()))
    index = pd.MultiIndex.from_tuples(rows, names=["curve", "parameter"])
    columns = {
        "median": parameter_draws.compute_median(values),
        **parameter_draws.compute_interval(values),
    }
    return pd.DataFrame(columns, index)


def quality(result: Result) -> pd.DataFrame:
    """Tabulate the log quality of each item, which is its random effect on utility.

    Parameters
    ----------
    result : Fit or Estimate
        Result of a ``GeographicChoice`` or ``RepeatChoice`` model with ``quality=True``.

    Returns
    -------
    pandas.DataFrame
        One row per item, in order of decreasing quality. ``quality`` and ``sd`` are the mean and
        standard deviation of the log quality, and ``chosen`` is the weighted number of choices of
        the item.

    Raises
    ------
    ValueError
        If the model has no qualities.

    Examples
    --------
    >>> import choicezoo as cz
    >>> trips, venues = cz.datasets.dinners(trips=300, venues=30, random_seed=0)
    >>> data = cz.ChoiceData.from_trips(
    ...     trips, venue="venue", origin=("from_lat", "from_lon"), venues=venues
    ... )
    >>> cz.quality(cz.GeographicChoice(rank=None).estimate(data)).columns.tolist()
    ['quality', 'sd', 'chosen']
    """
    validate_result(result, "quality")
    if "quality" not in result.model.variable_dims:
        raise ValueError("This model has no qualities. Fit GeographicChoice or RepeatChoice.")

    design = result._problem.design
    mean, sd = result._get_moments("quality")
    items = pd.Index(result._problem.coords["item"], name=result.data.tasks.roles.alt)
    chosen_item_indices = get_label_indices(design.alts, items)[
        design.encode_choices(design.responses[:, 0])
    ]
    choice_counts = np.bincount(chosen_item_indices, design.weight, len(items))

    table = pd.DataFrame({"quality": mean, "sd": sd, "chosen": choice_counts}, items)
    return table.sort_values("quality", ascending=False, kind="stable")


def stages(result: Result, *, session: float | None = None) -> pd.DataFrame:
    """Estimate the novelty and timing submodels (stages) of repeat consumption.

    The novelty submodel is a binary logit of whether an event is a repeat or a new item. The timing
    submodel describes session lengths and the gaps between events. Both are fitted directly to the
    events, since they share no parameter with ``RepeatChoice``.

    Parameters
    ----------
    result : Fit or Estimate
        Result of a model fitted to data from ``ChoiceData.from_events``.
    session : float, optional
        Time gap that ends a session, in the units of the event times. By default the timing
        submodel is omitted.

    Returns
    -------
    pandas.DataFrame
        The columns ``estimate`` and ``se``, which is NaN for the timing submodel. The index levels
        are ``stage`` and ``parameter``.
    """
    validate_result(result, "stages")
    events = get_required_source(result.data, EventSource, "stages")
    tables = {"novelty": NoveltyModel(events).build_summary()}
    if session is not None:
        tables["timing"] = TimingModel(events, session).build_summary().to_frame("estimate")
    return pd.concat(tables, names=["stage", "parameter"])
