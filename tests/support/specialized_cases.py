"""Data and configurations for the models of trips, events and trees, which are not in `CASES`."""

from functools import cache

import choicezoo as cz
from tests.support.model_cases import CASES, MULTILEVEL_NESTS, read_data, simulate_table

TRIP_COLUMNS = {"venue": "venue", "origin": ("from_lat", "from_lon")}
EVENT_COLUMNS = {"person": "listener", "item": "song", "time": "minute"}


@cache
def get_trip_tables(trip_count=2500, venue_count=150):
    """Return a table of trips and the table of their venues."""
    return cz.datasets.dinners(trips=trip_count, venues=venue_count, random_seed=0)


@cache
def get_trip_data(alternative_count, seed=0):
    """Return the default trips with `alternative_count` sampled venues in each choice set."""
    trips, venues = get_trip_tables()
    return cz.ChoiceData.from_trips(
        trips, **TRIP_COLUMNS, venues=venues, alternatives=alternative_count, random_seed=seed
    )


@cache
def get_event_table(has_ties=False):
    """Return a table of listening events. `has_ties` rounds the times down to 8 minutes."""
    table = cz.datasets.listening(persons=25, events=90, songs=60, random_seed=0)
    if has_ties:
        return table.assign(minute=table["minute"] // 8 * 8)
    return table


def read_events(table=None, **options):
    if table is None:
        table = get_event_table()
    return cz.ChoiceData.from_events(table, **EVENT_COLUMNS | options)


def _make_tree_data():
    return read_data(simulate_table(CASES["nested"], 80, 20, 0, is_ragged=True), False)


# Each value is a model and a function that returns its data.
SPECIALIZED_CASES = {
    "trips": (cz.GeographicChoice(rank="bucketed"), lambda: get_trip_data(15)),
    "events": (cz.RepeatChoice(recency="pleco", window=20), lambda: read_events(alternatives=10)),
    "tree": (cz.TreeLogit(MULTILEVEL_NESTS), _make_tree_data),
}
