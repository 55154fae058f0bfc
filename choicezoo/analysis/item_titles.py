"""Look up the column that a user declares as the items' titles."""

from collections.abc import Sequence

import pandas as pd

from choicezoo.analysis.recommendation_candidates import get_values_by_id
from choicezoo.data.choice_data import ChoiceData
from choicezoo.utils.labels import get_label_indices, make_unknown_name_error


def look_up_titles(name: str, ids: pd.Index, datasets: Sequence[ChoiceData]) -> pd.Series:
    """Return the column `name` for the items `ids`, from the first of `datasets` that has each.

    The title of an item that is in none of them is missing.
    """
    data = datasets[0]
    if not isinstance(name, str):
        raise TypeError(f"titles= is the name of a column, not a {type(name).__name__}.")
    if name not in data.attributes:
        raise make_unknown_name_error("column", name, data.attributes, "titles=")

    # `get_label_indices` returns the last occurrence of a repeated id, so the order is reversed.
    columns = [get_values_by_id(name, "item", dataset) for dataset in reversed(datasets)]
    if columns[-1] is None:
        raise ValueError(
            f"Column {name!r} in titles= varies within an item. Name a column with one value for "
            f"each {data.tasks.roles.alt}."
        )
    titles = pd.concat([column for column in columns if column is not None])
    indices = get_label_indices(ids, titles.index)
    return titles.iloc[indices].where(indices >= 0).set_axis(ids)
