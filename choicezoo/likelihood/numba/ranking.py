"""Ranked and best-worst responses, each stage of which is packed as a separate task.

`PackedDesign.stage_table` has the shape (pack, 2, lane). Row STAGE_SIGN is -1 in a stage that asks
for the worst alternative, which is the best one under negated utilities, and otherwise 1. Row
STAGE_FIRST_INDEX is the flat (pack, lane) index of the response's first stage, or -1 in a first
stage.
"""

from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.packing import (
    FIRST_CELL,
    STAGE_FIRST_INDEX,
    STAGE_SIGN,
    PackedDesign,
)
from choicezoo.likelihood.numba.simd import SIMD_WIDTH, load_lanes, store_lanes
from choicezoo.utils.typing import FloatArray


@jit_inline
def negate_worst_stages(
    packed: PackedDesign, group: int, component: int, values: FloatArray
) -> None:
    """Negate values[component] in the stages that ask for the worst alternative.

    `values` has the shape (component, cell, lane), and holds utilities or their gradients.
    """
    pack_table = packed.pack_table
    first_pack = packed.group_offsets[group]
    cell_offset = component * values.shape[1] - pack_table[first_pack, FIRST_CELL]
    for pack in range(first_pack, packed.group_offsets[group + 1]):
        sign = load_lanes(packed.stage_table, 2 * pack + STAGE_SIGN)
        first_index = cell_offset + pack_table[pack, FIRST_CELL]
        end_index = cell_offset + pack_table[pack + 1, FIRST_CELL]
        for index in range(first_index, end_index):
            store_lanes(values, index, sign * load_lanes(values, index))


@jit_inline
def sum_stage_logliks(packed: PackedDesign, group: int, task_values: FloatArray) -> None:
    """Add the log-probability of each later stage to that of its response's first stage.

    `task_values` (pack, 2, lane) belongs to one component, and its row 0 holds the
    log-probabilities.
    """
    first_pack = packed.group_offsets[group]
    for pack in range(first_pack, packed.group_offsets[group + 1]):
        for lane in range(SIMD_WIDTH):
            first_stage = int(packed.stage_table[pack, STAGE_FIRST_INDEX, lane])
            if first_stage >= 0:
                target_pack = first_stage // SIMD_WIDTH - first_pack
                target_lane = first_stage % SIMD_WIDTH
                task_values[target_pack, 0, target_lane] += task_values[pack - first_pack, 0, lane]
