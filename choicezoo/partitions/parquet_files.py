"""Find Parquet files, read them one at a time, and verify that they form one table."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from glob import glob
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.formats import wide
from choicezoo.data.read_table import read_table
from choicezoo.data.validation import factorize_labels
from choicezoo.utils.executors import ExecutorLike, map_jobs
from choicezoo.utils.labels import format_values, make_unknown_name_error, normalize_label
from choicezoo.utils.threads import get_cpu_count

type FileLocation = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_IDS_PER_JOB = 5_000_000  # person ids that one job holds in memory
_PARQUET_SUFFIXES = (".parquet", ".pq")


@dataclass(frozen=True, eq=False)
class ParquetFiles:
    """Parquet files, and the call that reads each as `ChoiceData`.

    Attributes
    ----------
    paths
        The absolute paths of the files that have rows.
    reader
        A constructor of `ChoiceData`, such as `ChoiceData.from_long`.
    keywords
        The keyword arguments of `reader`.
    seed
        The seed for sampled alternatives, so that every pass draws the same ones. None if `reader`
        does not sample.
    """

    paths: tuple[Path, ...]
    reader: Callable[..., ChoiceData]
    keywords: dict[str, Any]
    seed: int | None

    def read_file(self, file_index: int) -> ChoiceData:
        """Read the file `paths[file_index]`."""
        seed_keywords = {}
        if self.seed is not None:
            seed_keywords = {"random_seed": np.random.default_rng([self.seed, file_index])}

        path = self.paths[file_index]
        with add_filename_to_errors(path):
            return self.reader(_read_parquet(path), **self.keywords | seed_keywords)

    def map_files[R](
        self, function: Callable[[int, ChoiceData], R], executor: ExecutorLike
    ) -> Iterator[R]:
        """Run one pass: yield `function(file_index, data)` for each file, in order."""

        def process_file(file_index: int) -> R:
            data = self.read_file(file_index)
            with add_filename_to_errors(self.paths[file_index]):
                return function(file_index, data)

        return map_jobs(process_file, range(len(self.paths)), executor)

    def get_fingerprints(self) -> list[tuple[int, int]]:
        """Return the size and modification time of each file."""
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.paths)]

    def validate_disjoint_persons(self, id_count: int, executor: ExecutorLike) -> None:
        """Raise `ValueError` if a person is in more than one file.

        The `id_count` ids are sharded by hash, with one job per shard, to bound the memory.
        """
        person_column = self.keywords["person"]
        shard_count = -(-id_count // MAX_IDS_PER_JOB)

        def read_ids(path: Path, shard: int) -> pd.Series:
            with add_filename_to_errors(path):
                # If the schema lacks the column, it is the table's index, so read everything.
                columns = [person_column] if person_column in pq.read_schema(path).names else None
                labels = factorize_labels(read_table(_read_parquet(path, columns))[person_column])[
                    1
                ]
            # Numeric ids are hashed as floats, so that 1 and 1.0 fall in the same shard.
            values = labels.to_numpy(float if labels.dtype.kind in "iuf" else None)
            return pd.Series(labels[pd.util.hash_array(values) % shard_count == shard])

        def validate_shard(shard: int) -> None:
            ids = pd.concat(
                {file_index: read_ids(path, shard) for file_index, path in enumerate(self.paths)}
            )
            duplicates = ids[ids.duplicated()]
            if len(duplicates):
                duplicate_id = duplicates.iloc[0]
                file_indices = ids[ids == duplicate_id].index.get_level_values(0)
                raise ValueError(
                    f"{person_column} = {normalize_label(duplicate_id)} is in more than one file: "
                    f"{format_values(str(self.paths[index]) for index in file_indices)}. Partition "
                    f"the table by {person_column!r}, so that one file has all of a person's rows. "
                    "If ids restart in each file, make them unique."
                )

        list(map_jobs(validate_shard, range(shard_count), executor))


def resolve_wide_attributes(files: ParquetFiles) -> dict[str, wide.SourceByAlternative]:
    """Resolve the patterns of `attributes=` once, since one file may lack a rare choice."""
    keywords = files.keywords
    attributes = keywords["attributes"]
    ranks = keywords["choice"] if keywords.get("ranked") else None
    response_columns: list[Any] = [keywords["choice"], keywords.get("worst")]
    if ranks is not None:
        response_columns = list(ranks) if isinstance(ranks, list | tuple) else []

    with add_filename_to_errors(files.paths[0]):
        columns = pd.Index(pq.read_schema(files.paths[0]).names)
    response_columns = [name for name in response_columns if name is not None]
    for name in response_columns:
        if name not in columns:
            raise make_unknown_name_error("column", name, columns, "choice= or worst=")

    role_columns = [*response_columns, keywords["person"], keywords.get("weight")]
    attribute_columns, availability_columns, rank_columns = wide.resolve_patterns(
        columns.drop(role_columns, errors="ignore"), attributes, keywords.get("available"), ranks
    )

    # Read responses only until every inferred label is confirmed to be an alternative.
    inferred_labels = set(map(normalize_label, chain(*attribute_columns.values())))
    confirmed_labels = set(
        map(normalize_label, chain(availability_columns, rank_columns, [keywords.get("outside")]))
    )
    for path in files.paths:
        if inferred_labels <= confirmed_labels or not response_columns:
            break
        with add_filename_to_errors(path):
            responses = read_table(_read_parquet(path, response_columns))
        for name in response_columns:
            confirmed_labels.update(map(normalize_label, responses[name].unique()))

    wide.validate_inferred_alternatives(attributes, attribute_columns, confirmed_labels)
    return attribute_columns


def _read_parquet(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    use_threads = get_cpu_count() >= pa.cpu_count()  # Arrow's thread pool would use every core
    with pq.ParquetFile(path) as file:
        table = pd.DataFrame(file.read(columns, use_threads).to_pandas(use_threads=use_threads))
    # Dask counts Arrow's unused memory toward a worker's limit, and would pause the worker.
    pa.default_memory_pool().release_unused()
    return table


@contextmanager
def add_filename_to_errors(path: Path) -> Iterator[None]:
    """Add `path` to the message of an I/O, memory or validation error raised in the block."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no file {str(path)!r}. Every worker must see the files at the same paths."
        ) from None
    except MemoryError:
        raise MemoryError(f"{path} does not fit in memory. Write smaller files.") from None
    except (pa.ArrowException, OSError) as error:
        raise ValueError(
            f"Cannot read {path} as Parquet. Check that it is complete. {error}"
        ) from None
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None


def find_parquet_files(location: FileLocation) -> tuple[Path, ...]:
    """Return the absolute paths of the nonempty files, after verifying that their schemas agree.

    `location` is a file, a directory, a glob pattern or an iterable of files.
    """
    if isinstance(location, str | os.PathLike):
        paths = _expand_path(Path(location).expanduser())
    elif isinstance(location, Iterable) and not isinstance(location, pd.DataFrame):
        paths = [Path(path).expanduser() for path in location]
    else:
        raise TypeError(
            "Partitions take a directory, a glob pattern or a list of Parquet files, not a "
            f"{type(location).__name__}. For a table in memory, use ChoiceData."
        )

    nonempty_paths: list[Path] = []
    expected_types: dict[str, str] = {}
    for path in map(Path.absolute, paths):
        with add_filename_to_errors(path), pq.ParquetFile(path) as file:
            if file.metadata.num_rows:
                column_types = {
                    field.name: _describe_type(field.type) for field in file.schema_arrow
                }
                column_types.pop("__index_level_0__", None)
                expected_types = expected_types or column_types
                reference_path = nonempty_paths[0] if nonempty_paths else path
                _validate_schema(column_types, expected_types, reference_path)
                nonempty_paths.append(path)

    if not nonempty_paths:
        raise FileNotFoundError(f"There is no Parquet file with any rows in {location!r}.")
    return tuple(nonempty_paths)


def _expand_path(path: Path) -> list[Path]:
    """List a file, the matches of a glob pattern, or the Parquet files under a directory.

    A directory search skips files and subdirectories whose names start with "." or "_".
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        return sorted(map(Path, glob(str(path), recursive=True)))
    return sorted(
        file_path
        for file_path in path.rglob("*")
        if file_path.suffix.lower() in _PARQUET_SUFFIXES
        and file_path.is_file()
        and not any(part.startswith((".", "_")) for part in file_path.relative_to(path).parts)
    )


def _describe_type(data_type: pa.DataType) -> str:
    """Return a description of `data_type` that is equal for compatible Arrow types."""
    if pa.types.is_dictionary(data_type):
        return f"categories of {_describe_type(data_type.value_type)}"

    numeric_predicates = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_boolean,
        pa.types.is_decimal,
    )
    if any(predicate(data_type) for predicate in numeric_predicates):
        return "numbers"
    return "text" if "string" in str(data_type) else str(data_type)


def _validate_schema(
    column_types: dict[str, str], expected_types: dict[str, str], reference_path: Path
) -> None:
    """Verify that a file has the columns and types of the file at `reference_path`."""
    unshared_columns = sorted(column_types.keys() ^ expected_types.keys())
    if unshared_columns:
        raise ValueError(
            f"Only one of this file and {reference_path} has {format_values(unshared_columns)}. "
            "Give all files the same columns."
        )

    for name, column_type in column_types.items():
        expected_type = expected_types[name]
        if column_type != expected_type and "null" not in (column_type, expected_type):
            raise ValueError(
                f"Column {name!r} holds {column_type}, but in {reference_path} it holds "
                f"{expected_type}. Give it one type in every file."
            )
