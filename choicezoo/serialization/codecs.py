"""Serialize Python values to JSON and tables to Arrow, and deserialize them.

Unlike pickle, deserialization constructs only the types that this module lists.
"""

import datetime as dt
import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import lazy_loader as lazy
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

pz = lazy.load("preliz")  # slow to import, and only priors need it

# The types that are stored as strings, by tag. datetime precedes date, which is its base class.
_STRING_ENCODED_TYPES = {"timestamp": dt.datetime, "date": dt.date, "decimal": Decimal}


def _encode_value(value: Any) -> Any:
    """Return `value` as a JSON scalar if it is one, and otherwise as [type tag, content]."""
    if type(value) is str:
        return value
    if isinstance(value, np.ndarray):
        return ["array", _encode_value(value.tolist())]
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    if value is pd.NA or value is pd.NaT:
        return None
    if type(value).__module__.startswith("preliz") and _is_prior_class(type(value)):
        return ["prior", _encode_value((type(value).__name__, _get_prior_arguments(value)))]
    if isinstance(value, Mapping):
        return ["dict", _encode_value(list(value.items()))]
    for container_type in (list, tuple, set, frozenset):
        if isinstance(value, container_type):
            return [container_type.__name__, [_encode_value(item) for item in value]]
    for tag, value_type in _STRING_ENCODED_TYPES.items():
        if isinstance(value, value_type):
            return [tag, str(value)]
    return str(value)  # sufficient for labels, which are matched by their string form


def _is_prior_class(cls: type) -> bool:
    return issubclass(cls, pz.distributions.distributions.Distribution | pz.Dirichlet)


def _get_prior_arguments(prior: Any) -> dict[str, Any]:
    """Return the constructor keywords that recreate the PreliZ distribution `prior`."""
    if isinstance(prior, pz.Dirichlet):
        return {"alpha": prior.alpha}
    if isinstance(prior, pz.Mixture):
        return {"dists": prior.dist, "weights": prior.weights}
    if isinstance(prior, pz.Truncated | pz.Censored):
        return {"dist": prior.dist, "lower": prior.lower, "upper": prior.upper}
    return dict(prior.params_dict)


def _decode_prior(content: Any) -> Any:
    class_name, arguments = _decode_value(content)
    prior_class = getattr(pz, class_name, None)
    if not (isinstance(prior_class, type) and _is_prior_class(prior_class)):
        raise ValueError(f"{class_name!r} is not a PreliZ distribution.")
    return prior_class(**arguments)


_DECODERS_BY_TAG: dict[str, Callable[[Any], Any]] = {
    "array": lambda content: np.array(_decode_value(content)),
    "prior": _decode_prior,
    "dict": lambda content: dict(_decode_value(content)),
    "list": lambda content: list(map(_decode_value, content)),
    "tuple": lambda content: tuple(map(_decode_value, content)),
    "set": lambda content: set(map(_decode_value, content)),
    "frozenset": lambda content: frozenset(map(_decode_value, content)),
    "timestamp": pd.Timestamp,
    "date": dt.date.fromisoformat,
    "decimal": Decimal,
}


def _decode_value(encoded: Any) -> Any:
    """Invert `_encode_value`."""
    if not isinstance(encoded, list):
        return encoded
    return _DECODERS_BY_TAG[encoded[0]](encoded[1])


def serialize_value(value: Any) -> str:
    """Return `value` as JSON that preserves the types of containers, dates, arrays and priors."""
    return json.dumps(_encode_value(value))


def deserialize_value(text: str) -> Any:
    """Invert `serialize_value`."""
    return _decode_value(json.loads(text))


def _encode_column(column: pd.Series) -> tuple[pd.Series, Any]:
    """Convert `column` to a type that Arrow supports, and return it with its encoding.

    The encoding is None for an unchanged column, "json" for Python objects, and
    (categories, ordered) for the codes of a categorical column.
    """
    dtype = column.dtype
    column = column.reset_index(drop=True)
    if isinstance(dtype, pd.CategoricalDtype):
        return column.cat.codes, (list(dtype.categories), dtype.ordered)
    if isinstance(dtype, pd.SparseDtype):
        return _encode_column(column.sparse.to_dense())
    if dtype.kind in "biufmMU" or isinstance(dtype, pd.StringDtype):
        return column, None
    return pd.Series(list(map(serialize_value, column)), dtype="str"), "json"


def _decode_column(column: pd.Series, encoding: Any) -> Any:
    """Invert `_encode_column`."""
    if encoding is None:
        return column
    if encoding == "json":
        return pd.Series(list(map(deserialize_value, column)), dtype=object)
    categories, is_ordered = encoding
    return pd.Categorical.from_codes(column, pd.Index(categories, tupleize_cols=False), is_ordered)


def serialize_table(table: pd.DataFrame) -> NDArray[np.uint8]:
    """Return `table`, without its index, as a compressed Arrow IPC stream.

    Column names need not be strings, so they are stored in the schema's metadata.
    """
    columns, encodings = zip(*(_encode_column(column) for _, column in table.items()), strict=True)
    encoded_table = pd.DataFrame({str(index): column for index, column in enumerate(columns)})
    arrow_table = pa.Table.from_pandas(encoded_table)
    metadata = {"columns": serialize_value(list(zip(table.columns, encodings, strict=True)))}
    arrow_table = arrow_table.replace_schema_metadata(arrow_table.schema.metadata | metadata)

    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, arrow_table.schema, options=options) as writer:
        writer.write_table(arrow_table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def deserialize_table(content: NDArray[np.uint8]) -> pd.DataFrame:
    """Invert `serialize_table`."""
    arrow_table = pa.ipc.open_stream(content.tobytes()).read_all()
    arrow_table.validate(full=True)
    # (name, encoding) pairs.
    column_metadata = deserialize_value(arrow_table.schema.metadata[b"columns"])

    encoded_table = arrow_table.to_pandas()
    columns = {
        key: _decode_column(encoded_table[key], encoding)
        for key, (_, encoding) in zip(encoded_table, column_metadata, strict=True)
    }
    return pd.DataFrame(columns).set_axis([name for name, _ in column_metadata], axis=1)
