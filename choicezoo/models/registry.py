"""Load a saved fit or estimate."""

import os
from pathlib import Path
from typing import cast

import choicezoo
from choicezoo.models.base import Model
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit, SamplingMetadata
from choicezoo.results.multimodal_fit import create_fit
from choicezoo.results.partitioned import PartitionedEstimate
from choicezoo.serialization.result_file import read_result, translate_load_errors


def load(path: str | os.PathLike[str]) -> Fit | Estimate | PartitionedEstimate:
    """Load a result from a file that its ``save`` method wrote.

    The file holds no pickled objects, and no code in it is run.

    Parameters
    ----------
    path : str or os.PathLike
        Path of the netCDF file. A leading ``~`` is expanded.

    Returns
    -------
    Fit, Estimate or PartitionedEstimate
        The saved result, with its model.

    Raises
    ------
    ValueError
        If the file is damaged, was not written by choicezoo, or has a newer format.

    Examples
    --------
    >>> import tempfile
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> estimate = cz.MNL("time + cost").estimate(data)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = estimate.save(f"{directory}/mnl.nc")
    ...     loaded = cz.load(f"{directory}/mnl.nc")
    >>> loaded.model
    MNL(utility='time + cost')
    """
    file_path = Path(path).expanduser()
    problem, record, tree = read_result(file_path, _get_model_class)
    with translate_load_errors(file_path):
        if record["kind"] == "partitioned":
            return PartitionedEstimate.from_state(problem, record, tree)
        if record["kind"] == "fit":
            return create_fit(problem, tree, SamplingMetadata.from_record(record))
        return cast(Model, problem.model).estimate_class.from_state(problem, record, tree)


def _get_model_class(name: str) -> type[Model]:
    """Return the public model class called `name`."""
    model_class = getattr(choicezoo, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise ValueError(f"This version of choicezoo has no model class named {name!r}.")
    return model_class
