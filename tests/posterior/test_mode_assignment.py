"""The assignment of draws to posterior modes, on synthetic chains."""

import numpy as np
import pytest

from choicezoo.posterior.mode_assignment import assign_modes


def draw_chains(chain_offsets):
    """Return normal draws (chain, draw, segment, term) around two distinct segments."""
    noise = np.random.default_rng(0).normal(0, 0.1, (len(chain_offsets), 1000, 2, 3))
    segment_means = np.array([[1.0], [-1.0]])
    return segment_means + np.reshape(chain_offsets, (-1, 1, 1, 1)) + noise


@pytest.mark.parametrize("stuck_draw_count", [150, 300, 1000])
def test_assign_modes_makes_no_mode_of_a_stuck_chain(stuck_draw_count):
    points = draw_chains([0, 0, 0])
    points[0, :stuck_draw_count] = points[0, 0]

    assert not assign_modes(points).any()


def test_assign_modes_separates_real_modes_beside_a_stuck_chain():
    points = draw_chains([0, 0, 5])
    points[0, :300] = points[0, 0]

    actual = assign_modes(points)

    assert (actual[:2] == 0).all()
    assert (actual[2] == 1).all()
