"""Select attributes by lasso on a subset of the items, and leave the other items for modeling."""

import warnings
from dataclasses import dataclass
from itertools import compress
from numbers import Real

import numpy as np
import pandas as pd
from formulaic.parser.types import Term
from scipy import sparse
from threadpoolctl import threadpool_limits

from choicezoo.attributes.indicators import AttributesWarning
from choicezoo.attributes.lasso import AggregatedBinaryData, cross_validate_lasso
from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.design import formula
from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.identification import find_unidentified_terms
from choicezoo.utils.labels import format_values
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray, RandomSeed
from choicezoo.utils.validation import validate_integer

_CONSTANT_NOTE = "constant on the selection's items"
_UNIDENTIFIED_NOTE = "not identified on the remaining items"
_MIN_RELATIVE_SD = 1e-12  # relative to the column's magnitude; anything less is rounding error
_MIN_DUPLICATE_CORRELATION = 1 - 1e-10


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The result of ``select``: a formula of the selected terms, and the data to fit it to.

    Attributes
    ----------
    utility : str
        A formula of the selected terms, all of which are identified on ``data``.
    data : ChoiceData
        The choices about the items that were not used for the selection.
    table : pandas.DataFrame
        One row per candidate term, in decreasing order of absolute standardized coefficient. The
        columns are the lasso ``coef``, its ``standardised`` value, whether the term is
        ``selected``, and a ``note`` with the reason why a term was excluded.
    penalty : float
        The penalty with the lowest cross-validated log loss.
    path : pandas.DataFrame
        One row per penalty tried, with the cross-validated ``loss`` and the number of ``terms``.
    folds : pandas.Series
        The fold, numbered from 1, of each item that was used for the selection.
    """

    utility: str
    data: ChoiceData
    table: pd.DataFrame
    penalty: float
    path: pd.DataFrame
    folds: pd.Series

    def __repr__(self) -> str:
        return (
            f"Selection({self.table['selected'].sum():,} of {len(self.table):,} terms, from "
            f"{len(self.folds):,} items; {len(self.data.tasks.alts):,} items remain)"
        )


def select(
    data: ChoiceData,
    utility: str,
    *,
    holdout: float = 0.5,
    folds: int = 5,
    most: int | None = None,
    random_seed: RandomSeed = None,
) -> Selection:
    """Select terms of a utility by a cross-validated lasso logit on held-out items.

    The lasso minimizes the mean log loss plus a penalty on the absolute coefficients of the
    standardized terms. The intercept is not penalized, and a factor is selected if any of its
    levels is. The responses to the remaining items are not used, so the selection does not bias a
    model that is fitted to them.

    Parameters
    ----------
    data : ChoiceData
        Picks (binary choices) with observed responses.
    utility : str
        A formula of the candidate terms, such as ``"columns('g_*')"``. It must have an intercept.
    holdout : float, default 0.5
        The fraction of the items to use for the selection.
    folds : int, default 5
        The number of cross-validation folds. All responses to an item are in one fold.
    most : int, optional
        The maximum number of nonzero coefficients. By default there is no limit.
    random_seed : int or numpy.random.Generator, optional
        The seed for the held-out items and their folds.

    Returns
    -------
    Selection
        The selected terms as a formula, the data of the remaining items, and the lasso's results.

    Raises
    ------
    ValueError
        If ``data`` has choice sets or no responses, if ``utility`` contains the item itself or no
        intercept, or if the held-out items are too few to cross-validate.

    Warns
    -----
    AttributesWarning
        If no term is selected, in which case the formula is ``"1"``, or if a selected term is
        dropped because the remaining items do not identify it.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(items=300, attributes=10, random_seed=0)
    >>> selection = cz.attributes.select(study.data, "columns('x*')", random_seed=0)
    >>> list(selection.table.columns)
    ['coef', 'standardised', 'selected', 'note']
    >>> len(selection.folds)
    150
    """
    item_fold = _assign_folds(data, holdout, folds, np.random.default_rng(random_seed))
    if most is not None:
        validate_integer("most", most, 1)
    encoder, design = FormulaEncoder.fit_transform_all_columns(utility, data)
    _validate_candidates(encoder, design, data)

    unique_rows, response, weight, group_fold = _aggregate_tasks(design, item_fold)
    matrix, term_sd, notes = _standardize_columns(
        design.dense_matrix[unique_rows], weight, design.terms
    )
    is_eligible = np.array([not note for note in notes])
    if not is_eligible.any():
        raise ValueError(
            f"No term of {utility!r} varies among the {np.sum(item_fold >= 0):,} held-out items. "
            "Add attributes, or raise holdout=."
        )

    standardized_coef = np.zeros(len(is_eligible))
    with threadpool_limits(1):
        lasso_data = AggregatedBinaryData(
            matrix[:, np.flatnonzero(is_eligible)], response, weight, group_fold
        )
        standardized_coef[is_eligible], penalty, path = cross_validate_lasso(lasso_data, most)

    remaining_data = data.with_items(item_fold < 0)
    columns_by_term = encoder.spec.term_indices
    nonzero_terms = [
        term for term, columns in columns_by_term.items() if standardized_coef[columns].any()
    ]
    unidentified_terms = _find_terms_to_drop(nonzero_terms, remaining_data)
    is_selected = np.zeros(len(is_eligible), bool)
    for term in nonzero_terms:
        if term in unidentified_terms:
            for column in columns_by_term[term]:
                notes[column] = _UNIDENTIFIED_NOTE
        else:
            is_selected[columns_by_term[term]] = True

    table = pd.DataFrame(
        {
            "coef": standardized_coef / term_sd,
            "standardised": standardized_coef,
            "selected": is_selected,
            "note": notes,
        },
        pd.Index(design.terms, name="term"),
    ).drop(INTERCEPT)
    selected_terms = [term for term in nonzero_terms if term not in unidentified_terms]
    _warn_about_selection(selected_terms, unidentified_terms)

    is_held_out = item_fold >= 0
    held_out_items = design.alts[is_held_out].rename(data.tasks.roles.alt)
    return Selection(
        utility=formula.format_formula(selected_terms),
        data=remaining_data,
        table=table.sort_values("standardised", key=abs, ascending=False, kind="stable"),
        penalty=penalty,
        path=path,
        folds=pd.Series(item_fold[is_held_out] + 1, held_out_items, name="fold"),
    )


def _assign_folds(
    data: ChoiceData, holdout: float, fold_count: int, rng: np.random.Generator
) -> IntArray:
    """Return each item's fold, or -1 for an item that is reserved for modeling."""
    validate_choice_data(data)
    tasks = data.tasks
    if not tasks.is_binary:
        raise ValueError(
            "select needs picks (binary choices). It holds out items, which would remove "
            "alternatives from choice sets. Compare a few utilities with cz.compare."
        )
    if tasks.chosen is None:
        raise ValueError("These data have no choices to learn from. Name the picked column.")
    if not isinstance(holdout, Real) or not 0 < holdout < 1:
        raise ValueError(f"holdout= is a fraction of the items, between 0 and 1, not {holdout!r}.")
    validate_integer("folds", fold_count, 2)

    item_count = len(tasks.alts)
    held_out_count = round(holdout * item_count)
    if not fold_count <= held_out_count < item_count:
        raise ValueError(
            f"holdout={holdout} takes {held_out_count:,} of {item_count:,} items, but each of the "
            f"{fold_count} folds needs one, and some must remain. Change holdout= or folds=."
        )

    random_rank = rng.permutation(item_count)
    item_fold = np.where(random_rank < held_out_count, random_rank % fold_count, -1)
    for description, response_code in (("positive responses", 0), ("negative responses", -1)):
        folds_with_response = np.unique(item_fold[tasks.alt[tasks.chosen == response_code]])
        if np.sum(folds_with_response >= 0) < 2:
            raise ValueError(
                f"Column {tasks.roles.choice!r} has {description} in fewer than two folds of the "
                "held-out items, so nothing can be cross-validated. Add data, or raise holdout=."
            )
    return item_fold


def _validate_candidates(encoder: FormulaEncoder, design: DesignMatrix, data: ChoiceData) -> None:
    """Require an intercept in the utility, and reject terms that use the item's label."""
    if INTERCEPT not in design.terms:
        raise ValueError(
            "select fits an intercept that is not penalized, since attributes would otherwise be "
            "selected as proxies for it. Remove '0 +' or '- 1' from the utility."
        )
    for reference in formula.get_column_references(encoder.spec.formula):
        if reference.column in ("alt", data.tasks.roles.alt):
            raise ValueError(
                f"The utility contains {reference.column!r}, the item itself, which does not "
                "generalize to other items. Remove it."
            )


def _aggregate_tasks(
    design: DesignMatrix, item_fold: IntArray
) -> tuple[IntArray, IntArray, FloatArray, IntArray]:
    """Group the held-out tasks that have the same fold, term values and response.

    Return each group's unique row in `design`, 0/1 response, total weight and fold.
    """
    task_indices = np.flatnonzero(item_fold[design.alt] >= 0)
    distinct_row = design.deduplicate_rows().unique_row_index[task_indices]
    response = np.asarray(design.chosen)[task_indices] + 1
    group_key = (
        item_fold[design.alt[task_indices]] * len(design.dense_matrix) + distinct_row
    ) * 2 + response

    _, first_indices, group = np.unique(group_key, return_index=True, return_inverse=True)
    group_weight = np.bincount(group, design.weight[task_indices])
    first_tasks = task_indices[first_indices]
    group_fold = item_fold[design.alt[first_tasks]]
    return design.unique_row_index[first_tasks], response[first_indices], group_weight, group_fold


def _standardize_columns(
    matrix: FloatArray, weight: FloatArray, terms: tuple[str, ...]
) -> tuple[sparse.csr_array, FloatArray, list[str]]:
    """Return the standardized `matrix`, each column's standard deviation, and a note for each.

    The note is the reason to exclude the column from the lasso, or is empty. Columns are centered
    on their medians, so that a rare indicator stays sparse.
    """
    magnitude = abs(matrix).max(axis=0)
    normalized_weight = weight / weight.sum()
    matrix = matrix - np.median(matrix, axis=0)
    mean = normalized_weight @ matrix
    sd = np.sqrt(np.maximum(normalized_weight @ matrix**2 - mean**2, 0))
    has_variation: BoolArray = sd > _MIN_RELATIVE_SD * magnitude
    sd[~has_variation] = 1.0
    matrix /= sd

    # Rounding errors would determine how the lasso splits one effect between identical columns.
    centered = (matrix - mean / sd) * np.sqrt(normalized_weight)[:, None]
    is_duplicate = (abs(centered.T @ centered) > _MIN_DUPLICATE_CORRELATION) & has_variation

    notes = [_CONSTANT_NOTE] * len(terms)
    for column in compress(range(len(terms)), has_variation):
        first_duplicate = int(np.argmax(is_duplicate[column]))
        if first_duplicate == column:
            notes[column] = ""
        else:
            notes[column] = f"the same as {terms[first_duplicate]} on the selection's items"
    return sparse.csr_array(matrix), sd, notes


def _find_terms_to_drop(terms: list[Term], remaining_data: ChoiceData) -> list[Term]:
    """Return the `terms` to remove so that `remaining_data` identifies the others."""
    encoder, design = FormulaEncoder.fit_transform_all_columns(
        formula.format_formula(terms), remaining_data
    )
    return find_unidentified_terms(design, encoder.spec, encoder.reference_ranks)


def _warn_about_selection(selected_terms: list[Term], unidentified_terms: list[Term]) -> None:
    """Issue one `AttributesWarning` if terms were dropped or none was selected."""
    messages = []
    if unidentified_terms:
        messages.append(
            f"The lasso chose {format_values(map(str, unidentified_terms), 10)}, which the "
            "remaining items cannot identify, so the utility omits them. A higher min_count= "
            "avoids rare tags."
        )
    if not selected_terms:
        messages.append(
            "No term was selected, so the utility is '1', an intercept alone. The lasso detects "
            "only effects that persons share, and not those that cancel between persons."
        )
    if messages:
        warnings.warn(" ".join(messages), AttributesWarning, stacklevel=3)
