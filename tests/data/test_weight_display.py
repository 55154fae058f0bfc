"""The display of weighted data."""

import pytest

from choicezoo.data import display
from tests.support.panels import read_panel
from tests.support.strata import simulate_strata


@pytest.mark.parametrize(
    ("weight_type", "weight", "expected_description", "expected_count"),
    [
        ("survey", 1 / 60, "weight (survey weights), adding up to 1", "1.000"),
        ("survey", 50_000, "weight (survey weights), adding up to 3,000,000", "3,000,000"),
        ("frequency", 2, "weight (frequency weights), adding up to 120", "120"),
    ],
)
def test_display_shows_weights_on_input_scale(
    weight_type, weight, expected_description, expected_count
):
    table = simulate_strata([10], [1], [[1, 1]]).assign(weight=weight)

    data = read_panel(table, weight="weight", weight_type=weight_type)

    assert dict(display.get_data_properties(data))["Weights"] == expected_description
    assert display.build_alternatives_table(data, 3).rows[0][1] == expected_count
