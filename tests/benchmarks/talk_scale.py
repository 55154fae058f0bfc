"""Time and memory from input tables to a point estimate, for a million trips or events.

Usage: python -m tests.benchmarks.talk_scale lognormal|bucketed|free|pleco

`lognormal` and `bucketed` estimate GeographicChoice, and `free` and `pleco` RepeatChoice.
"""

import resource
import sys
import time

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import choicezoo as cz

OBSERVATION_COUNT = 1_000_000
VENUE_COUNT = 100_000
TOWN_COUNT = 200


def simulate_trips(rng):
    """Return the trips, the venues and the true log qualities.

    Each choice set has 24 venues with approximately log-uniform distance ranks. The choice among
    them depends only on quality, so quality has a coefficient of 1.
    """
    town_centers = rng.normal(0, 0.5, (TOWN_COUNT, 2))
    town_sds = np.geomspace(0.003, 0.2, TOWN_COUNT)

    def draw_locations(count):
        town = rng.integers(TOWN_COUNT, size=count)
        return town_centers[town] + town_sds[town, None] * rng.normal(size=(count, 2))

    locations = draw_locations(VENUE_COUNT)
    origins = draw_locations(OBSERVATION_COUNT)
    quality = rng.normal(0, 0.7, VENUE_COUNT)

    # Rank r within a random 1/64 subset of the venues is about rank 64 r among all of them.
    subsets = np.array_split(rng.permutation(VENUE_COUNT), 64)
    full_tree = KDTree(locations)
    subset_trees = [KDTree(locations[subset]) for subset in subsets]
    subset_ranks = [1, 2, 3, 5, 8, 13, 21, 34]

    chosen_venues = []
    for chunk_index, chunk in enumerate(np.array_split(origins, 640)):
        subset_index = chunk_index % 64
        neighbor_indices = subset_trees[subset_index].query(chunk, subset_ranks)[1]
        distant_venues = subsets[subset_index][neighbor_indices]
        nearby_venues = full_tree.query(chunk, 32)[1][:, rng.permutation(32)[:16]]
        choice_sets = np.hstack([nearby_venues, distant_venues])
        choices = (quality[choice_sets] + rng.gumbel(size=choice_sets.shape)).argmax(axis=1)
        chosen_venues.append(choice_sets[np.arange(len(chunk)), choices])

    trips = pd.DataFrame(origins, columns=["lat", "lon"])
    trips = trips.assign(venue=np.concatenate(chosen_venues))
    venues = pd.DataFrame(locations, columns=["lat", "lon"]).assign(venue=range(VENUE_COUNT))
    return trips, venues, pd.Series(quality)


def simulate_events(rng, person_count=2000, item_count=50_000):
    """Return the events and the true log qualities.

    A repeat draws 30 past events with a power law in the lag, and chooses among them by quality.
    """
    sequence_length = OBSERVATION_COUNT // person_count
    quality = rng.normal(0, 0.5, item_count)
    popularity = 1 / np.arange(10, item_count + 10)
    items = rng.choice(item_count, (person_count, sequence_length), p=popularity / popularity.sum())

    for step in range(1, sequence_length):
        lag_weights = (np.arange(1, step + 1) + 2.0) ** -1.3
        lags = 1 + rng.choice(step, (person_count, 30), p=lag_weights / lag_weights.sum())
        candidates = np.take_along_axis(items, step - lags, 1)
        choices = (quality[candidates] + rng.gumbel(size=candidates.shape)).argmax(axis=1)
        is_repeat = rng.random(person_count) < 0.9
        repeated_items = candidates[np.arange(person_count), choices]
        items[:, step] = np.where(is_repeat, repeated_items, items[:, step])

    minutes = rng.lognormal(2, 2, items.shape).cumsum(axis=1)
    columns = {
        "person": np.repeat(range(person_count), sequence_length),
        "item": items.ravel(),
        "minute": minutes.ravel(),
    }
    return pd.DataFrame(columns), pd.Series(quality)


def print_resource_usage(label, start_time):
    max_rss_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{label}: {time.perf_counter() - start_time:.0f} s, {max_rss_gb:.2f} GB", flush=True)


def main():
    curve_type = sys.argv[1]
    rng = np.random.default_rng(0)
    if curve_type in ("lognormal", "bucketed"):
        table, venues, true_quality = simulate_trips(rng)
        start_time = time.perf_counter()
        model = cz.GeographicChoice(distance=curve_type, rank=curve_type)
        data = cz.ChoiceData.from_trips(table, venue="venue", origin=("lat", "lon"), venues=venues)
    else:
        table, true_quality = simulate_events(rng)
        start_time = time.perf_counter()
        model = cz.RepeatChoice(recency=curve_type)
        data = cz.ChoiceData.from_events(table, person="person", item="item", time="minute")
    print_resource_usage(data, start_time)

    estimate = model.estimate(data)
    print_resource_usage(estimate, start_time)

    correlation = cz.quality(estimate)["quality"].corr(true_quality)
    print(f"quality_sd {estimate.params['quality_sd'].item():.2f}, correlation {correlation:.2f}")


if __name__ == "__main__":
    main()
