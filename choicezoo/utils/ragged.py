"""Index arithmetic for ragged arrays.

A ragged array stores its groups consecutively. Its *offsets*, of shape (group + 1,), hold the index
of each group's first element, followed by the total number of elements.
"""

import numpy as np

from choicezoo.utils.typing import IntArray


def sizes_to_offsets(sizes: IntArray) -> IntArray:
    """Convert group sizes (group,) to offsets (group + 1,)."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def offsets_to_group_indices(offsets: IntArray) -> IntArray:
    """Convert offsets (group + 1,) to the group index of each element."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def concatenate_ranges(offsets: IntArray, group_indices: IntArray) -> tuple[IntArray, IntArray]:
    """Concatenate the groups `group_indices` of a ragged array.

    Return their new offsets, and the original index of each of their elements.
    """
    sizes = np.diff(offsets)[group_indices]
    new_offsets = sizes_to_offsets(sizes)
    shifts = offsets[group_indices] - new_offsets[:-1]
    return new_offsets, np.repeat(shifts, sizes) + np.arange(new_offsets[-1])
