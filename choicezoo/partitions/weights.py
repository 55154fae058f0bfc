"""Give the weights of all files one type and one scale."""

from dataclasses import replace

import numpy as np

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.weights import infer_weight_type
from choicezoo.partitions.parquet_files import ParquetFiles
from choicezoo.utils.executors import ExecutorLike
from choicezoo.utils.typing import FloatArray, IntArray

_PERSON_INDEX_BITS = 32  # the file index fills the higher bits, so persons differ between files


def resolve_weight_type(files: ParquetFiles, executor: ExecutorLike) -> ParquetFiles:
    """Return `files` with the `weight_type` inferred from all files, unless one is declared."""
    weight_column = files.keywords.get("weight")
    if weight_column is None or files.keywords.get("weight_type") is not None:
        return files

    unscaled_files = replace(files, keywords=files.keywords | {"weight_type": "frequency"})
    samples = [_select_decisive_tasks(0, unscaled_files.read_file(0))]
    first_weights = samples[0][0]
    if not (first_weights % 1).any():  # one fractional weight determines the type without a pass
        samples = list(unscaled_files.map_files(_select_decisive_tasks, executor))

    weight, person = map(np.concatenate, zip(*samples, strict=True))
    weight_type = infer_weight_type(weight, person, weight_column)
    return replace(files, keywords=files.keywords | {"weight_type": weight_type})


def _select_decisive_tasks(file_index: int, data: ChoiceData) -> tuple[FloatArray, IntArray]:
    """Return the weights and persons of a few tasks that imply the same type as all of them."""
    weight = data.tasks.weight
    person = data.tasks.person
    is_same_person = np.diff(person) == 0

    indices = [weight.argmin(), weight.argmax(), (weight % 1).argmax()]
    # Add one pair of tasks of the same person, and one such pair whose weights differ.
    for is_match in (is_same_person, is_same_person & (np.diff(weight) != 0)):
        for index in np.flatnonzero(is_match)[:1]:
            indices += [index, index + 1]

    task_indices = np.unique(indices)
    return weight[task_indices], person[task_indices] + (file_index << _PERSON_INDEX_BITS)


def rescale_weights(data: ChoiceData, weight_scale: float) -> ChoiceData:
    """Return one file's `data` with the user's weights divided by the global `weight_scale`."""
    tasks = data.tasks
    weight = tasks.weight * (tasks.weight_scale / weight_scale)
    return replace(data, tasks=replace(tasks, weight=weight, weight_scale=weight_scale))
