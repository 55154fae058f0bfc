"""The variables of a utility's group terms, and their place in the likelihood's parameters."""

from typing import Any

import numpy as np

from choicezoo.design.group_effects import GroupEffectIndex
from choicezoo.parameters.spec import NONNEGATIVE, ParameterDict, ParameterSpec, PriorType
from choicezoo.utils.typing import FloatArray

GROUP_SD = ParameterSpec(
    "group_sd",
    ("group_term",),
    NONNEGATIVE,
    PriorType.BY_LABEL,
    description="How much that term's coefficient differs between the levels of the column after "
    "the |, as a standard deviation. The term 1 is a level's baseline utility.",
)
GROUP_EFFECT = ParameterSpec("group_effect", ("group_level",), is_item_level=True)
GROUP_SD_PRIOR_SCALE = 1.0  # of each standard deviation's half-normal prior, in units of utility


def get_group_coords(index: GroupEffectIndex | None) -> dict[str, list[Any]]:
    """Return the labels of the dimensions of `group_sd` and `group_effect`."""
    if index is None:
        return {}
    return {
        GROUP_SD.dims[0]: [block.label for block in index.blocks],
        GROUP_EFFECT.dims[0]: index.effect_labels,
    }


def to_group_parameters(params: ParameterDict) -> FloatArray:
    """Return the values that end the likelihood's `structural_parameters`."""
    return np.concatenate([params[GROUP_SD.name], params[GROUP_EFFECT.name]])
