"""The public interface to one table of choices that is stored in many Parquet files."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any, Self

import numpy as np

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.read_table import read_table
from choicezoo.models.base import Model
from choicezoo.partitions.estimate import estimate_from_files
from choicezoo.partitions.parquet_files import (
    FileLocation,
    ParquetFiles,
    find_parquet_files,
    resolve_wide_attributes,
)
from choicezoo.partitions.weights import resolve_weight_type
from choicezoo.problem.covariance import StandardErrorKind
from choicezoo.results.partitioned import PartitionedEstimate
from choicezoo.utils.executors import ExecutorLike
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer


class Partitions:
    """Choice data in Parquet files that are partitioned by person, for out-of-core estimation.

    All rows of a person must be in one file, and all files must have the same columns and types.
    Create an instance with one of the ``from_*`` methods. Each takes the files, and then the
    keywords of the ``ChoiceData`` method of the same name. ``person`` is required: where there are
    no persons, name a column with a unique id for each task.

    Parameters
    ----------
    files : ParquetFiles
        The files and their reader, as built by the ``from_*`` methods.

    Examples
    --------
    >>> import tempfile
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> roles = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     for index, partition in table.groupby(table["person"] % 2):
    ...         partition.to_parquet(f"{directory}/{index}.parquet")
    ...     partitions = cz.Partitions.from_long(directory, **roles)
    ...     estimate = partitions.estimate(cz.MNL("alt + time + cost"))
    >>> len(partitions)
    2
    >>> list(estimate.summary().columns)
    ['estimate', 'se']
    """

    def __init__(self, files: ParquetFiles) -> None:
        self._files = files

    @classmethod
    def from_long(cls, files: FileLocation, **keywords: Any) -> Self:
        """Open files in long format, with one row per alternative of each task.

        Parameters
        ----------
        files : str, path-like or iterable of path-like
            A directory, a glob pattern or a list of Parquet files.
        **keywords
            Keyword arguments of ``ChoiceData.from_long``. ``person`` is required.

        Returns
        -------
        Partitions
            The partitioned data.
        """
        return cls._from_reader(ChoiceData.from_long, files, keywords)

    @classmethod
    def from_wide(cls, files: FileLocation, **keywords: Any) -> Self:
        """Open files in wide format, with one row per task.

        Parameters
        ----------
        files : str, path-like or iterable of path-like
            A directory, a glob pattern or a list of Parquet files.
        **keywords
            Keyword arguments of ``ChoiceData.from_wide``. ``person`` is required.

        Returns
        -------
        Partitions
            The partitioned data.
        """
        parquet_files = cls._from_reader(ChoiceData.from_wide, files, keywords)._files
        attributes = resolve_wide_attributes(parquet_files)
        resolved_keywords = parquet_files.keywords | {"attributes": attributes}
        return cls(replace(parquet_files, keywords=resolved_keywords))

    @classmethod
    def from_picks(cls, files: FileLocation, **keywords: Any) -> Self:
        """Open files of picks (binary choices), with one row per yes/no decision.

        Parameters
        ----------
        files : str, path-like or iterable of path-like
            A directory, a glob pattern or a list of Parquet files.
        **keywords
            Keyword arguments of ``ChoiceData.from_picks``. ``person`` is required, and so is
            ``items`` if ``picked`` is None.

        Returns
        -------
        Partitions
            The partitioned data.
        """
        if keywords.get("picked") is None and keywords.get("items") is None:
            raise ValueError(
                "Files without a picked= column need items=, or each file would infer its negative "
                "responses from a different list of items."
            )
        return cls._from_reader(ChoiceData.from_picks, files, keywords)

    @classmethod
    def from_catalogue(cls, files: FileLocation, **keywords: Any) -> Self:
        """Open files with one row per choice of an item from a catalog.

        Alternatives are sampled separately for each file, and are the same in every pass.

        Parameters
        ----------
        files : str, path-like or iterable of path-like
            A directory, a glob pattern or a list of Parquet files.
        **keywords
            Keyword arguments of ``ChoiceData.from_catalogue``. ``person`` is required.

        Returns
        -------
        Partitions
            The partitioned data.
        """
        return cls._from_reader(ChoiceData.from_catalogue, files, keywords)

    @classmethod
    def from_trips(cls, files: FileLocation, **keywords: Any) -> Self:
        """Open files with one row per trip from an origin to a venue.

        Alternatives are sampled separately for each file, and are the same in every pass.

        Parameters
        ----------
        files : str, path-like or iterable of path-like
            A directory, a glob pattern or a list of Parquet files.
        **keywords
            Keyword arguments of ``ChoiceData.from_trips``. ``person`` is required.

        Returns
        -------
        Partitions
            The partitioned data.
        """
        return cls._from_reader(ChoiceData.from_trips, files, keywords)

    @classmethod
    def _from_reader(
        cls, reader: Callable[..., ChoiceData], files: FileLocation, keywords: dict[str, Any]
    ) -> Self:
        """Validate `keywords` against the signature of `reader`, and find the files."""
        bound_arguments = signature(reader).bind(None, **keywords)
        bound_arguments.apply_defaults()
        arguments = bound_arguments.arguments
        if arguments["person"] is None:
            raise ValueError(
                "Partitions need person=, to check that no person is in two files. Where there are "
                "no persons, name a column with a unique id for each task."
            )
        if arguments.get("choice", "") is None or not arguments.get("observed", True):
            raise ValueError(
                "Partitions are for estimation, so they need choices. Name the choice column, and "
                "do not pass observed=False."
            )

        seed = None
        if "random_seed" in arguments:
            seed = int(np.random.default_rng(arguments["random_seed"]).integers(2**32))
        catalogs = {
            name: read_table(arguments[name])
            for name in ("items", "venues")
            if arguments.get(name) is not None
        }
        return cls(ParquetFiles(find_parquet_files(files), reader, keywords | catalogs, seed))

    @property
    def paths(self) -> tuple[Path, ...]:
        """The absolute paths of the files that have rows."""
        return self._files.paths

    def read(self, number: int) -> ChoiceData:
        """Read one file into memory.

        Parameters
        ----------
        number : int
            The zero-based index of the file in ``paths``.

        Returns
        -------
        ChoiceData
            The tasks of that file. The weight type is that of all files together.
        """
        validate_integer("number", number, 0, len(self) - 1)
        return self._files_with_weight_type.read_file(number)

    @cached_property
    def _files_with_weight_type(self) -> ParquetFiles:
        return resolve_weight_type(self._files, None)

    def estimate(
        self,
        model: Model,
        *,
        se: StandardErrorKind | None = None,
        starts: int | None = None,
        executor: ExecutorLike = None,
        random_seed: RandomSeed = 0,
    ) -> PartitionedEstimate:
        """Estimate a model by maximum likelihood, with one file in memory per worker.

        Newton's method starts from a fit to a sample of about 200,000 rows. Each iteration sums the
        log-likelihood, gradient and Hessian over the files.

        Parameters
        ----------
        model : Model
            An ``MNL``, a ``NestedLogit``, a ``CrossNestedLogit``, or a ``LatentClass`` without
            ``random`` and ``membership``.
        se : {"hessian", "robust", "clustered"}, optional
            The type of standard error. The default is that of ``Estimate.with_se``: ``"hessian"``,
            or a sandwich estimator under survey weights.
        starts : int, optional
            The number of random starts of a ``LatentClass``, which are run on the sample alone.
        executor : concurrent.futures.Executor or dask.distributed.Client, optional
            The workers that read the files. By default, this process reads them in turn.
        random_seed : int or numpy.random.Generator or None, default 0
            The seed of the sample and of the random starts.

        Returns
        -------
        PartitionedEstimate
            The parameter estimates and their standard errors.

        Raises
        ------
        ValueError
            If the model needs all data in memory, a person is in more than one file, or the utility
            has a transform such as ``scale`` that depends on all rows.
        RuntimeError
            If a file changes during the estimation.

        Warns
        -----
        ConvergenceWarning
            If the optimization did not converge, or its result is otherwise unreliable.
        SeparationWarning
            If some choices are predicted perfectly, so that a coefficient is unbounded.
        """
        rng = np.random.default_rng(random_seed)
        return estimate_from_files(self._files, model, se, starts, executor, rng)

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"Partitions({len(self):,} files, by {self._files.keywords['person']!r})"
