"""Serialization of a `PackedDesign` to a single byte buffer.

Each input of a compiled graph adds to its compile time and to the overhead of every call, so all
the arrays are passed as one input.

The buffer starts with an int64 header that has one 64-byte row for each array, in field order:
(start byte, end byte, *shape). The last element of the first row holds `has_outside_option`. The
arrays follow, each at an offset that is a multiple of 64 bytes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from choicezoo.likelihood.numba.jit import jit_entry_point
from choicezoo.likelihood.numba.packing import PackedDesign
from choicezoo.utils.ragged import sizes_to_offsets

type ByteArray = NDArray[np.uint8]

_ALIGNMENT_BYTES = 64
_HEADER_COLUMN_COUNT = _ALIGNMENT_BYTES // 8
_ARRAY_COUNT = len(PackedDesign._fields) - 1  # the last field is a Boolean
_ARRAY_DTYPES = (
    float,
    np.uint32,
    np.uint32,
    *[float] * 5,
    np.uint32,
    np.uint32,
    float,
    *[np.int64] * 4,
)


def serialize_packed_design(packed: PackedDesign) -> ByteArray:
    """Copy all the fields of `packed` into one byte buffer."""
    arrays: list[Any] = [
        np.ascontiguousarray(array, dtype)
        for array, dtype in zip(packed, _ARRAY_DTYPES, strict=False)
    ]
    block_counts = np.array([-(-array.nbytes // _ALIGNMENT_BYTES) for array in arrays])
    byte_offsets = _ALIGNMENT_BYTES * (_ARRAY_COUNT + sizes_to_offsets(block_counts))

    buffer = np.zeros(byte_offsets[-1], np.uint8)
    header_bytes = buffer[: _ALIGNMENT_BYTES * _ARRAY_COUNT]
    header = header_bytes.view(np.int64).reshape(_ARRAY_COUNT, _HEADER_COLUMN_COUNT)
    for header_row, offset, array in zip(header, byte_offsets, arrays, strict=False):
        header_row[: 2 + array.ndim] = offset, offset + array.nbytes, *array.shape
        buffer[header_row[0] : header_row[1]] = array.ravel().view(np.uint8)
    header[0, -1] = packed.has_outside_option
    return buffer


@jit_entry_point
def deserialize_packed_design(buffer: ByteArray) -> PackedDesign:
    """Return a `PackedDesign` whose arrays are views of `buffer`, without copying."""
    header_bytes = buffer[: _ALIGNMENT_BYTES * _ARRAY_COUNT]
    header = header_bytes.view(np.int64).reshape((_ARRAY_COUNT, _HEADER_COLUMN_COUNT))

    dense_terms = buffer[header[0, 0] : header[0, 1]].view(np.float64)
    sparse_ranges = buffer[header[1, 0] : header[1, 1]].view(np.uint32)
    sparse_columns = buffer[header[2, 0] : header[2, 1]].view(np.uint32)
    sparse_values = buffer[header[3, 0] : header[3, 1]].view(np.float64)
    task_table = buffer[header[4, 0] : header[4, 1]].view(np.float64)
    route_table = buffer[header[5, 0] : header[5, 1]].view(np.float64)
    stage_table = buffer[header[6, 0] : header[6, 1]].view(np.float64)
    utility_offset = buffer[header[7, 0] : header[7, 1]].view(np.float64)
    lookup_table = buffer[header[8, 0] : header[8, 1]].view(np.uint32)
    effect_indices = buffer[header[9, 0] : header[9, 1]].view(np.uint32)
    effect_values = buffer[header[10, 0] : header[10, 1]].view(np.float64)
    pack_table = buffer[header[11, 0] : header[11, 1]].view(np.int64)
    group_offsets = buffer[header[12, 0] : header[12, 1]].view(np.int64)
    subset_pairs = buffer[header[13, 0] : header[13, 1]].view(np.int64)
    nest_table = buffer[header[14, 0] : header[14, 1]].view(np.int64)

    return PackedDesign(
        dense_terms.reshape((header[0, 2], header[0, 3], header[0, 4])),
        sparse_ranges.reshape((header[1, 2], header[1, 3], header[1, 4])),
        sparse_columns,
        sparse_values,
        task_table.reshape((header[4, 2], header[4, 3], header[4, 4])),
        route_table.reshape((header[5, 2], header[5, 3], header[5, 4])),
        stage_table.reshape((header[6, 2], header[6, 3], header[6, 4])),
        utility_offset.reshape((header[7, 2], header[7, 3])),
        lookup_table.reshape((header[8, 2], header[8, 3], header[8, 4])),
        effect_indices.reshape((header[9, 2], header[9, 3], header[9, 4])),
        effect_values.reshape((header[10, 2], header[10, 3], header[10, 4])),
        pack_table.reshape((header[11, 2], header[11, 3])),
        group_offsets,
        subset_pairs.reshape((header[13, 2], header[13, 3])),
        nest_table.reshape((header[14, 2], header[14, 3])),
        header[0, -1] != 0,
    )
