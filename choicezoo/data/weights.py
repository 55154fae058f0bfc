"""Validate or infer the type of a weight column, and normalize survey weights."""

from typing import Literal, get_args

import numpy as np

from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.typing import FloatArray, IntArray

type WeightType = Literal["frequency", "survey"]


def validate_weight_type(weight_type: WeightType | None, column: str | None) -> None:
    """Raise unless `weight_type` is None, or a known type with a weight `column`."""
    if weight_type is None:
        return
    known_types = get_args(WeightType.__value__)
    if weight_type not in known_types:
        raise make_unknown_name_error("type of weight", weight_type, known_types, "weight_type=")
    if column is None:
        raise ValueError(
            f"weight_type={weight_type!r} needs a weight column. Pass weight=, or leave "
            "weight_type= out."
        )


def infer_weight_type(task_weight: FloatArray, task_person: IntArray, column: str) -> WeightType:
    """Return the default weight type, or raise if it is ambiguous. `task_person` is sorted."""
    if (task_weight % 1).any():
        return "survey"

    is_included = task_weight > 0  # a weight of 0 excludes a task under either type
    task_weight = task_weight[is_included]
    task_person = task_person[is_included]

    is_same_person = np.diff(task_person) == 0
    varies_within_person = np.diff(task_weight)[is_same_person].any()
    if is_same_person.any() and not varies_within_person and (task_weight != 1).any():
        raise ValueError(
            f"Column {column!r} holds one integer for each person (from {task_weight.min():g} to "
            f"{task_weight.max():g}), which can mean two things. Pass weight_type='survey' if it "
            "is the number of people whom the person represents, or weight_type='frequency' if "
            "the person really made each choice that many times."
        )
    return "frequency"


def get_weight_scale(task_weight: FloatArray, weight_type: WeightType | None) -> float:
    """Return the divisor that gives positive survey weights a mean of 1."""
    return float(task_weight[task_weight > 0].mean()) if weight_type == "survey" else 1.0
