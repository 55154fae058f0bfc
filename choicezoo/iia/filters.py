"""Rules that discard a pair's choice sets in which a third alternative resembles one of the two."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.read_table import TableLike, read_table
from choicezoo.data.sampled.trips import EARTH_RADIUS_KM
from choicezoo.data.validation import validate_role_columns
from choicezoo.iia.choice_set_counts import ChoiceSetCounts, PairCounts
from choicezoo.iia.exact_tests import iter_batches
from choicezoo.utils.labels import (
    format_values,
    get_label_indices,
    make_unknown_name_error,
    normalize_label,
)
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray

# From the aligned attribute tables of alternatives i, j and k to one Boolean per row.
type DiscardRule = Callable[[pd.DataFrame, pd.DataFrame, pd.DataFrame], Any]

MAX_TRIPLES = 100_000_000
_RELATIVE_TOLERANCE = 1e-9  # so that 4.4 - 3.9 counts as within 0.5


def shares_tag(column: str, *, sep: str | None = None) -> DiscardRule:
    """Create a rule that holds where k shares a tag with i and none with j.

    Parameters
    ----------
    column : str
        The column of tags. A cell is one tag, a list of tags, or text that is split at ``sep``. A
        missing cell has no tags.
    sep : str, default None
        The separator between tags in a text cell. By default, text is not split.

    Returns
    -------
    callable
        A rule on the pair (i, j) and a third alternative k, for the ``discard`` parameter of
        ``cz.iia.test``.

    Examples
    --------
    >>> import pandas as pd
    >>> import choicezoo as cz
    >>> rule = cz.iia.shares_tag("cuisine", sep="|")
    >>> i, j, k = (pd.DataFrame({"cuisine": [tags]}) for tags in ("thai", "pizza", "thai|vegan"))
    >>> rule(i, j, k).tolist()
    [True]
    """

    def parse_tags(cell: Any) -> frozenset[str]:
        if isinstance(cell, str):
            tags: Iterable[Any] = cell.split(sep) if sep else [cell]
        elif isinstance(cell, Iterable):
            tags = cell
        else:
            tags = [] if pd.isna(cell) else [cell]
        return frozenset(map(normalize_label, tags)) - {""}

    def parse_column(cells: pd.Series) -> Any:
        try:
            codes, distinct_cells = pd.factorize(cells, use_na_sentinel=False)
        except TypeError:  # lists are not hashable
            codes = np.arange(len(cells))
            distinct_cells = cells
        return np.fromiter(map(parse_tags, distinct_cells), object, len(distinct_cells))[codes]

    def apply_rule(*triple: pd.DataFrame) -> Any:
        tags_i, tags_j, tags_k = (parse_column(frame[column]) for frame in triple)
        return (tags_i & tags_k).astype(bool) & ~(tags_j & tags_k).astype(bool)

    return apply_rule


def close_in(column: str, *, apart: float = 1.0, within: float = 0.25) -> DiscardRule:
    """Create a rule that holds where k is close to i, and j is not, in a numeric column.

    Parameters
    ----------
    column : str
        The numeric column. A missing value is close to nothing.
    apart : float, default 1.0
        The minimum absolute difference between i and j.
    within : float, default 0.25
        The maximum absolute difference between i and k.

    Returns
    -------
    callable
        A rule on the pair (i, j) and a third alternative k, for the ``discard`` parameter of
        ``cz.iia.test``.

    Raises
    ------
    ValueError
        Unless ``0 <= within < apart``.

    Examples
    --------
    >>> import pandas as pd
    >>> import choicezoo as cz
    >>> rule = cz.iia.close_in("stars", within=0.5)
    >>> i, j, k = (pd.DataFrame({"stars": [stars]}) for stars in (4.5, 3.0, 4.0))
    >>> rule(i, j, k).tolist()
    [True]
    """
    if not 0 <= within < apart:
        raise ValueError(f"within= must be from 0 up to apart={apart!r}, not {within!r}.")

    def apply_rule(*triple: pd.DataFrame) -> Any:
        value_i, value_j, value_k = (_get_numeric_column(frame, column) for frame in triple)
        is_pair_distant = abs(value_i - value_j) >= apart * (1 - _RELATIVE_TOLERANCE)
        is_third_close = abs(value_i - value_k) <= within * (1 + _RELATIVE_TOLERANCE)
        return is_pair_distant & is_third_close

    return apply_rule


def nearby(
    latitude: str, longitude: str, *, apart: float = 3.0, near: float = 0.25, far: float = 0.75
) -> DiscardRule:
    """Create a rule that holds where k is geographically near i and far from j.

    All distances are great-circle distances.

    Parameters
    ----------
    latitude : str
        The column of latitudes, in degrees.
    longitude : str
        The column of longitudes, in degrees.
    apart : float, default 3.0
        The distance d between i and j must exceed this, in kilometers.
    near : float, default 0.25
        The distance between i and k must be at most ``near * d``.
    far : float, default 0.75
        The distance between j and k must exceed ``far * d``.

    Returns
    -------
    callable
        A rule on the pair (i, j) and a third alternative k, for the ``discard`` parameter of
        ``cz.iia.test``.

    Raises
    ------
    ValueError
        Unless ``apart >= 0`` and ``0 <= near <= far``.

    Examples
    --------
    >>> import pandas as pd
    >>> import choicezoo as cz
    >>> rule = cz.iia.nearby("lat", "lon")
    >>> i, j, k = (pd.DataFrame({"lat": [lat], "lon": [0.0]}) for lat in (51.50, 51.60, 51.51))
    >>> rule(i, j, k).tolist()
    [True]
    """
    if not (apart >= 0 and 0 <= near <= far):
        raise ValueError(f"Give apart >= 0 and 0 <= near <= far, not {apart}, {near} and {far}.")

    def read_coordinates(frame: pd.DataFrame) -> FloatArray:
        """Return the latitudes and longitudes in radians, with shape (2, row)."""
        latitudes = _get_numeric_column(frame, latitude)
        longitudes = _get_numeric_column(frame, longitude)
        invalid_latitudes = latitudes[abs(latitudes) > 90]
        if len(invalid_latitudes):
            raise ValueError(
                f"Column {latitude!r} holds {format_values(np.unique(invalid_latitudes))}. Give "
                "latitudes in degrees."
            )
        return np.radians([latitudes, longitudes])

    def compute_distance_km(origin: FloatArray, destination: FloatArray) -> FloatArray:
        """Apply the haversine formula."""
        latitude_term, longitude_term = np.sin((origin - destination) / 2) ** 2
        haversine = latitude_term + np.cos(origin[0]) * np.cos(destination[0]) * longitude_term
        return np.asarray(2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(haversine.clip(max=1))))

    def apply_rule(*triple: pd.DataFrame) -> Any:
        point_i, point_j, point_k = map(read_coordinates, triple)
        pair_distance = compute_distance_km(point_i, point_j)
        is_near_i = compute_distance_km(point_i, point_k) <= near * pair_distance
        is_far_from_j = compute_distance_km(point_j, point_k) > far * pair_distance
        return (pair_distance > apart) & is_near_i & is_far_from_j

    return apply_rule


def _get_numeric_column(frame: pd.DataFrame, column: str) -> FloatArray:
    """Return `column` as floats with NaN for missing values, or raise if it is not numeric."""
    values = frame[column]
    if not is_numeric_dtype(values):
        raise ValueError(
            f"Column {column!r} must hold numbers, but holds "
            f"{format_values(values.astype(str).unique())}. Convert it, or use shares_tag."
        )
    return np.asarray(values.to_numpy(float, na_value=np.nan))


def build_attribute_table(
    data: ChoiceData, fixed_attributes: pd.DataFrame, items: TableLike | None
) -> pd.DataFrame:
    """Join `fixed_attributes` and `items` into the table that a rule reads, by `tasks.alts`."""
    tasks = data.tasks
    alt_column = tasks.roles.alt
    attributes = fixed_attributes.copy()

    if items is not None:
        item_table = read_table(items)
        validate_role_columns(item_table, items=alt_column)
        item_labels = item_table[alt_column]
        duplicates = item_labels[item_labels.map(normalize_label).duplicated()]
        if len(duplicates):
            raise ValueError(
                f"Column {alt_column!r} of items= repeats {format_values(duplicates)}. List each "
                "once."
            )

        item_rows = get_label_indices(tasks.alts, item_labels)
        offered_alts = np.unique(tasks.alt[tasks.inside_rows])
        missing_alts = offered_alts[item_rows[offered_alts] < 0]
        if len(missing_alts):
            raise ValueError(
                f"Column {alt_column!r} of items= lacks {format_values(tasks.alts[missing_alts])}. "
                "Add their rows."
            )
        for name in item_table:
            attributes[name] = item_table[name].iloc[item_rows].array

    attributes[alt_column] = tasks.alts
    return attributes


def find_discarded_rows(
    rule: DiscardRule,
    counts: ChoiceSetCounts,
    pairs: PairCounts,
    attributes: pd.DataFrame,
    varying_names: list[Hashable],
    has_outside_option: bool,
) -> BoolArray:
    """Return, for each row of `pairs`, whether `rule` holds for any third item in its choice set.

    The rule is evaluated with the pair in both orders.
    """
    set_sizes = np.diff(counts.offsets)[pairs.choice_set]
    is_discarded = np.zeros(len(pairs.i), bool)
    if set_sizes.sum() > MAX_TRIPLES:
        raise ValueError(
            f"discard= would evaluate up to {set_sizes.sum():,} triples, and the limit is "
            f"{MAX_TRIPLES:,}. Raise min_tasks= to leave out rare choice sets."
        )

    for batch in iter_batches(set_sizes):
        offsets, cells = concatenate_ranges(counts.offsets, pairs.choice_set[batch])
        pair_row = offsets_to_group_indices(offsets) + batch.start
        i, j, k = counts.alt[np.array([pairs.i[pair_row], pairs.j[pair_row], counts.item[cells]])]
        # The outside option is alternative 0, and has no attributes to compare.
        is_triple = (k != i) & (k != j) & (np.minimum(i, k) >= has_outside_option)
        if not is_triple.any():
            continue

        # Evaluate the rule once for each distinct triple.
        pair_code = pd.factorize(i[is_triple] * len(attributes) + j[is_triple])[0]
        _, first_index, triple_index = np.unique(
            pair_code * len(attributes) + k[is_triple], return_index=True, return_inverse=True
        )
        table_i, table_j, table_k = (
            attributes.iloc[alts[is_triple][first_index]] for alts in (i, j, k)
        )
        resembles_i = _evaluate_rule(rule, varying_names, table_i, table_j, table_k)
        resembles_j = _evaluate_rule(rule, varying_names, table_j, table_i, table_k)
        is_discarded[pair_row[is_triple][(resembles_i | resembles_j)[triple_index]]] = True
    return is_discarded


def _evaluate_rule(
    rule: DiscardRule, varying_names: list[Hashable], *triple: pd.DataFrame
) -> BoolArray:
    """Call `rule`, raising a `ValueError` for a missing column or an invalid return value."""
    try:
        result = rule(*(frame.reset_index(drop=True) for frame in triple))
    except (KeyError, AttributeError) as error:
        name = error.name if isinstance(error, AttributeError) else next(iter(error.args), None)
        if name in varying_names:
            raise ValueError(
                f"discard= reads column {name!r}, which has more than one value for an "
                "alternative. Give one for each in a table, as items=."
            ) from None
        if isinstance(error, AttributeError):
            raise
        raise make_unknown_name_error("column", name, triple[0].columns, "discard=") from error

    if isinstance(result, pd.Series) and result.dtype == "boolean":
        result = result.to_numpy(bool, na_value=False)
    result = np.asarray(result)
    if result.shape != (len(triple[0]),) or result.dtype != bool:
        raise ValueError(
            "discard= takes DataFrames i, j and k, and must return True or False for each row, "
            "as in lambda i, j, k: (k['brand'] == i['brand']) & (k['brand'] != j['brand'])."
        )
    return result
