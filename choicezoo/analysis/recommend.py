"""Rank each person's unseen items by the probability of a positive response."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import log_expit, logsumexp, roots_hermitenorm, softmax

from choicezoo.analysis.item_titles import look_up_titles
from choicezoo.analysis.recommendation_candidates import CandidateGrid
from choicezoo.analysis.validation import validate_result
from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.diagnostics.redundant_components import compute_best_taste_probabilities
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.results.result import Result
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.typing import FloatArray, IntArray
from choicezoo.utils.validation import validate_integer

type _DrawIteratorFactory = Callable[[], Iterator[LikelihoodParameters]]

# Memory is bounded at three levels, each in array elements.
_MAX_CHUNK_ELEMENTS = 2**21  # probabilities of a chunk of persons, ranked before the next chunk
_MAX_BATCH_ELEMENTS = 2**24  # individual-level parameters in a batch of draws
_MAX_BLOCK_ELEMENTS = 2**21  # design matrix entries in a block of tasks, for one kernel call
_MIN_ELEMENTS_PER_TASK = 16  # limits the tasks in a block if the utility has few terms
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = roots_hermitenorm(15)


def recommend(
    result: Result,
    top: int = 10,
    *,
    persons: Any = None,
    items: Any = None,
    history: ChoiceData | None = None,
    include_passes: bool | None = None,
    titles: str | None = None,
) -> pd.DataFrame:
    """Rank each person's unseen items by the probability of a positive response.

    An item to which the person responded positively is never recommended. The probabilities
    include any item effects, and integrate over the effect of an item that the training data lack.

    Parameters
    ----------
    result : Fit or Estimate
        Result of any model of binary choices ("picks").
    top : int, default 10
        Maximum number of items per person.
    persons : scalar, iterable, pandas.DataFrame or os.PathLike, optional
        One or more person ids, or a table with the id and the person columns that the model uses.
        An unknown id is a new person. The default is the persons in the training data.
    items : iterable, pandas.DataFrame, str or os.PathLike, optional
        Candidate item ids, or an item catalog as a table or a path. The default is the items in
        the training responses.
    history : ChoiceData, optional
        Further binary choices whose items count as seen, such as held-out data. They do not
        update the individual-level parameters.
    include_passes : bool, optional
        Whether an item with a negative response (a "pass") is a candidate. By default it is only
        if the data list positive responses only, or every person responded to every item.
    titles : str, optional
        Column that has each item's title, in ``items`` or else in the data. The result then has
        that column after the item.

    Returns
    -------
    pandas.DataFrame
        One row per person and ``rank``, with the person and the item under their column names in
        the data, and the ``probability`` of a positive response. ``MultiTaste`` adds ``taste``,
        the taste that most probably accounts for that response, and its ``taste_probability``.

    Raises
    ------
    ValueError
        If the model was not fitted to binary choices, or if a column that it uses has no known
        value for a person or an item.

    Warns
    -----
    UserWarning
        If a person has no candidate items.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    >>> estimate = cz.MNL(study.utility).estimate(study.data)
    >>> table = cz.recommend(estimate, top=3)
    >>> list(table.columns), len(table)
    (['person', 'rank', 'item', 'probability'], 60)
    """
    validate_result(result, "recommend")
    validate_integer("top", top, 1)
    problem = result._problem
    datasets = _collect_datasets(result.data, history)
    if include_passes not in (None, True, False):
        raise ValueError(f"include_passes= must be True, False or None, not {include_passes!r}.")

    grid = CandidateGrid.from_arguments(problem, datasets, persons, items)
    item_titles = None
    if isinstance(titles, str) and titles in grid.supplied_items:
        item_titles = grid.supplied_items[titles]
    elif titles is not None:
        item_titles = look_up_titles(titles, grid.items.index, datasets)
    _validate_column_names(grid, titles)
    if include_passes is None:
        include_passes = result.data.picks_only or _is_fully_observed(datasets)
    seen_mask = grid.build_seen_mask(datasets, include_negative=not include_passes)
    table = _rank_all_persons(result, grid, seen_mask, top)

    person_column = grid.persons.index.name
    omitted_persons = grid.persons.index.delete(table["person"].unique())
    if len(omitted_persons):
        remedy = "Pass other items=" + ("" if include_passes else ", or include_passes=True")
        warnings.warn(
            f"No unseen item is left for {person_column} {format_values(omitted_persons)}. "
            f"{remedy}.",
            stacklevel=2,
        )

    person_ids = grid.persons.index[table.pop("person")]
    item_indices = table.pop("item")
    table.insert(0, person_column, person_ids)
    table.insert(2, grid.items.index.name, grid.items.index[item_indices])
    if item_titles is not None:
        table.insert(3, titles, item_titles.array[item_indices])
    return table


def _collect_datasets(train_data: ChoiceData, history: ChoiceData | None) -> list[ChoiceData]:
    """Return the training data and any `history`, or raise if they are not binary choices."""
    if not train_data.tasks.is_binary:
        raise ValueError(
            "Recommendations need a model fitted to picks (binary choices), but this one was "
            "fitted to choice sets. To rank the alternatives in a choice set, use predict."
        )
    if history is None:
        return [train_data]

    if not isinstance(history, ChoiceData) or not history.tasks.is_binary:
        raise TypeError(
            "history= must be a ChoiceData of picks (binary choices). Create it with from_picks."
        )
    if history.tasks.chosen is None:
        raise ValueError("history= has no observed responses. Create it with observed=True.")
    return [train_data, history]


def _validate_column_names(grid: CandidateGrid, titles: str | None) -> None:
    """Raise if the person, item or title column has the name of an output column."""
    output_columns = ["rank", "probability"]
    if grid.problem.has_component_subsets:
        output_columns += ["taste", "taste_probability"]

    id_columns = grid.persons.index.name, grid.items.index.name, titles
    if conflicts := [name for name in id_columns if name in output_columns]:
        raise ValueError(
            f"The table of recommendations reserves the column name {format_values(conflicts)}. "
            "Rename that column in the data."
        )


def _is_fully_observed(datasets: list[ChoiceData]) -> bool:
    """Return whether every training person responded to every training item in `datasets`."""
    train_tasks = datasets[0].tasks
    person_count = len(train_tasks.persons)
    item_count = len(train_tasks.alts)
    if person_count * item_count > sum(len(data.tasks.person) for data in datasets):
        return False

    # Unknown ids have the index -1, which selects the extra row or column.
    is_observed = np.zeros((person_count + 1, item_count + 1), bool)
    for data in datasets:
        tasks = data.tasks
        person_indices = get_label_indices(tasks.persons, train_tasks.persons)[tasks.person]
        item_indices = get_label_indices(tasks.alts, train_tasks.alts)[tasks.alt]
        is_observed[person_indices, item_indices] = True
    return bool(is_observed[:-1, :-1].all())


def _rank_all_persons(
    result: Result, grid: CandidateGrid, seen_mask: csr_array, top: int
) -> pd.DataFrame:
    """Rank the items for every person in `grid`, in chunks of persons.

    Persons with individual-level parameters use conditional draws, and the others use
    unconditional draws. The columns `person` and `item` are indices into `grid`.
    """
    problem = grid.problem
    train_indices = get_label_indices(grid.persons.index, problem.design.persons)
    is_conditional = (train_indices >= 0) & problem.likelihood.is_panel
    chunk_size = max(_MAX_CHUNK_ELEMENTS // len(grid.items), 1)

    tables = []
    iter_draws: _DrawIteratorFactory = result._iter_conditional_parameters
    for chunk in _iter_chunks(np.flatnonzero(is_conditional), chunk_size):
        tables.append(_rank_items(grid, chunk, train_indices, iter_draws, seen_mask, top))

    for chunk in _iter_chunks(np.flatnonzero(~is_conditional), chunk_size):
        parameter_indices = np.full(len(grid.persons), -1)
        if problem.design.person_covariates.has_regressors:
            parameter_indices[chunk] = np.arange(len(chunk))
        covariates = grid.build_person_covariates(chunk)
        iter_draws = partial(result._iter_unconditional_parameters, covariates)
        tables.append(_rank_items(grid, chunk, parameter_indices, iter_draws, seen_mask, top))
    return pd.concat(tables).sort_values(["person", "rank"], ignore_index=True)


def _rank_items(
    grid: CandidateGrid,
    person_indices: IntArray,
    parameter_indices: IntArray,
    iter_draws: _DrawIteratorFactory,
    seen_mask: csr_array,
    top: int,
) -> pd.DataFrame:
    """Return the `top` unseen items of each of `person_indices`, as indices into `grid`.

    `parameter_indices` gives, for every person in `grid`, the index on a draw's person axis, or
    -1 for the population-level parameters.
    """
    # New persons differ only in their columns, so duplicates are evaluated once.
    column_codes = [
        pd.factorize(column.iloc[person_indices])[0] for _, column in grid.persons.items()
    ]
    _, first_indices, unique_person_index = np.unique(
        np.column_stack([parameter_indices[person_indices], *column_codes]),
        axis=0,
        return_index=True,
        return_inverse=True,
    )
    unique_persons = person_indices[first_indices]
    probability = _predict_probabilities(grid, unique_persons, parameter_indices, iter_draws())
    probability = probability[unique_person_index]

    probability[seen_mask[person_indices].nonzero()] = -1  # sorts last, and is dropped below
    top_items = np.argsort(-probability, axis=1, kind="stable")[:, :top]
    probability = np.take_along_axis(probability, top_items, axis=1)
    rows, ranks = np.nonzero(probability >= 0)
    item_indices = top_items[rows, ranks]
    table = pd.DataFrame({"person": person_indices[rows], "item": item_indices, "rank": ranks + 1})
    table["probability"] = probability[rows, ranks]

    if grid.problem.has_component_subsets:
        unique_pairs, unique_pair_index = np.unique(
            [unique_persons[unique_person_index][rows], item_indices], axis=1, return_inverse=True
        )
        taste_probability = _compute_taste_probabilities(
            grid, unique_pairs[0], unique_pairs[1], parameter_indices, iter_draws()
        )[unique_pair_index]
        table["taste"] = np.array(grid.problem.component_labels)[taste_probability.argmax(axis=1)]
        table["taste_probability"] = taste_probability.max(axis=1)
    return table


def _iter_chunks(indices: IntArray, chunk_size: int) -> Iterator[IntArray]:
    for start in range(0, len(indices), chunk_size):
        yield indices[start : start + chunk_size]


def _iter_draw_batches(
    draws: Iterable[LikelihoodParameters],
) -> Iterator[list[LikelihoodParameters]]:
    """Group `draws` into batches, each of which ends once it reaches `_MAX_BATCH_ELEMENTS`."""
    batch = []
    element_count = 0
    for draw in draws:
        batch.append(draw)
        element_count += draw.coef.size + draw.log_weight.size
        if element_count >= _MAX_BATCH_ELEMENTS:
            yield batch
            batch = []
            element_count = 0
    if batch:
        yield batch


def _predict_probabilities(
    grid: CandidateGrid,
    person_indices: IntArray,
    parameter_indices: IntArray,
    draws: Iterable[LikelihoodParameters],
) -> FloatArray:
    """Return the probabilities (person, item), averaged over `draws` by the kernel of `predict`."""
    problem = grid.problem
    item_count = len(grid.items)
    elements_per_task = max(len(problem.design.terms), _MIN_ELEMENTS_PER_TASK)
    block_size = max(_MAX_BLOCK_ELEMENTS // (item_count * elements_per_task), 1)
    has_person_columns = len(grid.persons.columns) > 0

    probability_sum = np.zeros((len(person_indices), item_count))
    draw_count = 0
    likelihood: Likelihood | None = None
    pair_indices: IntArray = np.empty(0, np.int64)
    for batch in _iter_draw_batches(draws):
        draw_count += len(batch)
        for start in range(0, len(person_indices), block_size):
            block = person_indices[start : start + block_size]
            pair_count = len(block) * item_count
            # Without person columns, all blocks of the same size share one design matrix.
            if likelihood is None or len(pair_indices) != pair_count or has_person_columns:
                block_offsets, item_indices = np.divmod(np.arange(pair_count), item_count)
                design, pair_indices = grid.build_design(block[block_offsets], item_indices)
                likelihood = problem.model.create_likelihood(design)

            # The design matrix groups its tasks by person, with `item_count` tasks for each.
            design_persons = block[pair_indices[::item_count] // item_count]
            block_parameter_indices = parameter_indices[design_persons]
            batch_mean = likelihood.predict_probabilities(
                draw.select_persons(block_parameter_indices) for draw in batch
            )[0]
            block_sum = probability_sum[start : start + block_size].reshape(-1)  # a view
            block_sum[pair_indices] += batch_mean * len(batch)
    return probability_sum / draw_count


def _compute_taste_probabilities(
    grid: CandidateGrid,
    person_indices: IntArray,
    item_indices: IntArray,
    parameter_indices: IntArray,
    draws: Iterable[LikelihoodParameters],
) -> FloatArray:
    """Return the probability (pair, taste) that a taste accounts for a positive response.

    It is proportional to the probability that the taste has the highest utility among the
    person's tastes (the hard maximum), times the probability of a positive response under it.
    """
    problem = grid.problem
    incidence = problem.likelihood.subset_membership
    subset_count, taste_count = incidence.shape
    block_size = _MAX_BLOCK_ELEMENTS // max(len(problem.design.terms) * taste_count, subset_count)

    log_sum = np.full((len(person_indices), taste_count), -np.inf)
    for batch in _iter_draw_batches(draws):
        for start in range(0, len(person_indices), block_size):
            block = slice(start, start + block_size)
            design, pair_indices = grid.build_design(person_indices[block], item_indices[block])
            pair_indices = pair_indices + start
            attributes = design.get_rows(slice(None))

            for draw in batch:
                parameters = draw.select_persons(parameter_indices[person_indices[pair_indices]])
                utility = np.matvec(parameters.coef, attributes)
                best_probability = compute_best_taste_probabilities(
                    utility, np.exp(parameters.log_weight), incidence
                )
                log_probability = _compute_log_pick_probability(
                    design, utility, parameters.structural_parameters
                )
                with np.errstate(divide="ignore"):
                    log_joint = np.log(best_probability) + log_probability
                    log_sum[pair_indices] = np.logaddexp(log_sum[pair_indices], log_joint)
    return np.asarray(softmax(log_sum, axis=1))


def _compute_log_pick_probability(
    design: DesignMatrix, utility: FloatArray, structural_parameters: FloatArray
) -> FloatArray:
    """Return the log-probability of a positive response, for `utility` (row, taste) plus effects.

    The effects of new levels are integrated out by Gauss-Hermite quadrature.
    """
    group_effects = design.group_effects
    if group_effects is None:
        return np.asarray(log_expit(utility))
    row_index = design.unique_row_index
    utility = utility + group_effects.compute_utilities(structural_parameters)[row_index, None]
    if not len(group_effects.new_level_blocks):
        return np.asarray(log_expit(utility))

    block_sd = group_effects.split_parameters(structural_parameters)[1]
    new_levels = group_effects.matrix[:, group_effects.effect_count :]
    variance = new_levels.power(2) @ block_sd[group_effects.new_level_blocks] ** 2
    node_utility = utility[..., None] + np.sqrt(variance)[row_index, None, None] * _QUADRATURE_NODES
    weights = _QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum()
    return np.asarray(logsumexp(log_expit(node_utility), axis=-1, b=weights))
