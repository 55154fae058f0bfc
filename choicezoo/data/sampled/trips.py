"""Sample venues for trips, and compute each venue's distance and distance rank from the origin.

Nearby origins are grouped, and the venues are sorted once per group by their distance from its
centroid, the *anchor*. A trip's strata follow that order. Its ranks are nevertheless exact: by the
triangle inequality, counting the venues within a given distance of the origin requires scanning
only a thin annulus around the anchor.

Coordinates are unit vectors, and distances are chord lengths until they are converted to km.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numba
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from choicezoo.data.sampled import stratified_sampling
from choicezoo.data.sampled.catalog import CatalogSource
from choicezoo.data.sampled.stratified_sampling import StratifiedSample
from choicezoo.data.validation import validate_role_columns
from choicezoo.utils.labels import format_values
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray, IntArray

DISTANCE_COLUMN = "distance"
DISTANCE_RANK_COLUMN = "rank"
EARTH_RADIUS_KM = 6371.0088  # the mean radius, in km

# The target for anchors times venues, which sets the size of a group.
_TARGET_SORTED_ELEMENTS = 200_000_000
# Each trip sorts this many of the anchor's nearest venues itself, since its order differs from the
# anchor's most among them.
_NEAR_VENUE_COUNT = 256
_MIN_GROUP_SPLIT_SIZE = 1024  # origins
_JOB_COUNT = 8  # fixed, so that the sample does not depend on the CPU count
_TIE_TOLERANCE = 1e-12  # in Earth radii, or 6 micrometers

# Swapped coordinates are reported if the median distance to the nearest venue exceeds this many
# km, and swapping would divide it by more than this ratio.
_MAX_NEAREST_VENUE_KM = 100
_MAX_SWAPPED_DISTANCE_RATIO = 20
_MAX_SWAP_CHECK_ORIGINS = 1000


@dataclass(frozen=True, eq=False, kw_only=True)
class TripSource(CatalogSource):
    """The input of `ChoiceData.from_trips`: `choices` are the trips and `items` the venues."""

    origin: tuple[str, str]  # the (latitude, longitude) columns of `choices`
    location: tuple[str, str]  # the (latitude, longitude) columns of `items`
    min_distance_km: float  # the minimum distance, in km
    item_argument_name: ClassVar[str] = "venue"
    predictive_check_columns: ClassVar[tuple[str, ...]] = (DISTANCE_COLUMN, DISTANCE_RANK_COLUMN)

    @property
    def task_column(self) -> str:
        return "trip"

    @property
    def generated_columns(self) -> list[str]:
        return [*super().generated_columns, DISTANCE_COLUMN, DISTANCE_RANK_COLUMN]

    @property
    def _dropped_columns(self) -> list[str]:
        return [*super()._dropped_columns, *self.origin]

    def validate_tables(self, observed: bool) -> Self:
        """Also validate `floor` and the coordinates, and detect swapped latitude and longitude."""
        if not 0 < self.min_distance_km < np.inf:
            raise ValueError(
                f"floor= is the minimum distance in km, above 0, not {self.min_distance_km!r}."
            )
        trips = super().validate_tables(observed)

        step = len(trips._origin_vectors) // _MAX_SWAP_CHECK_ORIGINS + 1
        venue_tree = KDTree(trips._venue_vectors)
        origins = trips._origin_vectors[::step]
        swapped_origins = _parse_coordinates(
            self.choices[::step], self.origin[::-1], "origin", validate=False
        )
        median_km = np.median(venue_tree.query(origins)[0]) * EARTH_RADIUS_KM
        swapped_median_km = np.median(venue_tree.query(swapped_origins)[0]) * EARTH_RADIUS_KM
        if (
            median_km > _MAX_NEAREST_VENUE_KM
            and median_km > _MAX_SWAPPED_DISTANCE_RATIO * swapped_median_km
        ):
            raise ValueError(
                f"A typical origin is {median_km:,.0f} km from its nearest venue, but "
                f"{swapped_median_km:,.1f} km with {format_values(self.origin)} swapped. Give "
                "origin= and location= as (latitude, longitude)."
            )
        return trips

    @cached_property
    def _origin_vectors(self) -> FloatArray:
        return _parse_coordinates(self.choices, self.origin, "origin")

    @cached_property
    def _venue_vectors(self) -> FloatArray:
        return _parse_coordinates(self.items, self.location, "location")

    def _sample_items(
        self,
        task_indices: IntArray,
        chosen_items: IntArray | None,
        sample_size: int,
        rng: np.random.Generator,
    ) -> tuple[StratifiedSample, IntArray, dict[Any, Any]]:
        """Sample from strata that widen with distance, and add the distance and rank columns."""
        trip_count = len(task_indices)
        origins = self._origin_vectors[task_indices]
        venues = np.ascontiguousarray(self._venue_vectors.T)
        edges = stratified_sampling.make_geometric_strata(np.array([len(self.items)]), sample_size)
        venue_indices, ranks = np.empty((2, trip_count, sample_size), np.int32)
        is_chosen = np.zeros(venue_indices.shape, np.int8)
        distances = np.empty(venue_indices.shape)

        def sample_groups(job: tuple[list[IntArray], np.random.Generator]) -> None:
            job_groups, job_rng = job
            for group in job_groups:
                order = _VenueOrder(origins[group], venues)
                chosen_positions = (
                    None if chosen_items is None else order.get_positions(chosen_items[group])
                )
                group_edges = np.broadcast_to(edges, (len(group), sample_size + 1))
                sample = stratified_sampling.draw_stratified_sample(
                    group_edges, chosen_positions, job_rng
                )
                venue_indices[group], distances[group], ranks[group] = order.measure_venues(
                    sample.position.reshape(-1, sample_size)
                )
                is_chosen[group] = sample.is_chosen.reshape(-1, sample_size)

        group_size = max(
            trip_count * len(self.items) // _TARGET_SORTED_ELEMENTS, _NEAR_VENUE_COUNT // 16
        )
        groups = _group_nearby_points(origins, group_size)
        groups_by_job = [groups[job_index::_JOB_COUNT] for job_index in range(_JOB_COUNT)]
        map_in_threads(sample_groups, zip(groups_by_job, rng.spawn(_JOB_COUNT), strict=True))

        # Convert chord lengths to great-circle distances.
        distances = np.maximum(
            2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(distances / 2, 1)), self.min_distance_km
        )
        task_offsets = sample_size * np.arange(trip_count + 1)
        stratum_sizes = np.tile(np.diff(edges[0]), trip_count)
        extra_columns = {DISTANCE_COLUMN: distances.ravel(), DISTANCE_RANK_COLUMN: ranks.ravel()}
        row_venue = venue_indices.ravel()
        sample = StratifiedSample(task_offsets, row_venue, stratum_sizes, is_chosen.ravel())
        return sample, row_venue, extra_columns


class _VenueOrder:
    """The venues in approximate order of distance from each of a group of nearby origins.

    An origin's order is the anchor's, with the first `_NEAR_VENUE_COUNT` sorted again by distance
    from that origin. `origins` has shape (origin, 3), and `venues` has shape (3, venue).
    """

    def __init__(self, origins: FloatArray, venues: FloatArray) -> None:
        self.origins = origins
        self.anchor = origins.mean(axis=0)

        anchor_distances = np.sqrt(((venues - self.anchor[:, None]) ** 2).sum(axis=0))
        self.anchor_order = np.argsort(anchor_distances)
        self.anchor_distances = anchor_distances[self.anchor_order]
        self.sorted_venues = np.take(venues, self.anchor_order, axis=1)

        near_venues = self.sorted_venues[:, :_NEAR_VENUE_COUNT]
        squared_distances = ((origins[:, :, None] - near_venues) ** 2).sum(axis=1)
        self.near_order = np.argsort(squared_distances, axis=1)  # (origin, near venue)

    def get_positions(self, venue_indices: IntArray) -> IntArray:
        """Return the position of one venue per origin in that origin's order."""
        inverse_order = np.empty_like(self.anchor_order)
        inverse_order[self.anchor_order] = np.arange(len(inverse_order))
        anchor_positions = inverse_order[venue_indices]
        near_positions = (self.near_order == anchor_positions[:, None]).argmax(axis=1)
        return np.where(anchor_positions < _NEAR_VENUE_COUNT, near_positions, anchor_positions)

    def measure_venues(self, positions: IntArray) -> tuple[IntArray, FloatArray, IntArray]:
        """Return the index, chord length and rank of the venues at `positions` (origin, sample)."""
        clipped_positions = np.minimum(positions, self.near_order.shape[1] - 1)
        near_positions = np.take_along_axis(self.near_order, clipped_positions, axis=1)
        anchor_positions = np.where(positions < _NEAR_VENUE_COUNT, near_positions, positions)
        chords, ranks = _compute_chords_and_ranks(
            self.origins, self.anchor, self.sorted_venues, self.anchor_distances, anchor_positions
        )
        return self.anchor_order[anchor_positions], chords, ranks


def _parse_coordinates(
    table: pd.DataFrame, column_names: tuple[str, ...], role: str, *, validate: bool = True
) -> FloatArray:
    """Convert (latitude, longitude) columns in degrees to unit vectors (row, 3).

    The Euclidean distance between unit vectors is monotonic in the great-circle distance.
    """
    if isinstance(column_names, str) or len(column_names) != 2:
        raise TypeError(f"{role}= names two columns, as in ('lat', 'lon'), not {column_names!r}.")
    validate_role_columns(
        table, **{f"{role}[{index}]": name for index, name in enumerate(column_names)}
    )

    angles = []
    for name, coordinate, max_degrees in zip(
        column_names, ("latitude", "longitude"), (90, 360), strict=True
    ):
        degrees = pd.to_numeric(table[name], errors="coerce").to_numpy(float, na_value=np.nan)
        invalid_rows = np.flatnonzero(~(abs(degrees) <= max_degrees))  # includes NaN
        if validate and len(invalid_rows):
            raise ValueError(
                f"Column {name!r} must hold a {coordinate} in decimal degrees, but holds "
                f"{format_values(table[name].iloc[invalid_rows].unique())} in rows "
                f"{format_values(invalid_rows + 1)} (counted from 1). Correct them, and give "
                f"{role}= as (latitude, longitude)."
            )
        angles.append(np.radians(degrees))
    lat, lon = angles
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def _group_nearby_points(points: FloatArray, leaf_size: int) -> list[IntArray]:
    """Return the point indices in each leaf of a k-d tree.

    A leaf can exceed `leaf_size` if many points coincide. A large one is split into chunks.
    """
    groups = []
    nodes = [KDTree(points, leafsize=leaf_size).tree]
    while nodes:
        node = nodes.pop()
        if hasattr(node, "idx"):  # a leaf
            chunk_count = -(-len(node.idx) // max(leaf_size, _MIN_GROUP_SPLIT_SIZE))  # rounded up
            groups += np.array_split(node.idx, chunk_count)
        else:
            nodes += [node.less, node.greater]
    return groups


@numba.njit(cache=True, nogil=True)
def _compute_chords_and_ranks(
    origins: FloatArray,
    anchor: FloatArray,
    venues: FloatArray,
    anchor_distances: FloatArray,
    positions: IntArray,
) -> tuple[FloatArray, IntArray]:
    """Return the chord length and rank of the venues at `positions` (origin, sample).

    `venues` (3, venue) is sorted by `anchor_distances`, the chord lengths from `anchor`.
    """
    chords = np.empty(positions.shape)
    ranks = np.empty(positions.shape, np.int32)
    for trip in range(len(origins)):
        x, y, z = origins[trip]
        origin_offset = np.sqrt((x - anchor[0]) ** 2 + (y - anchor[1]) ** 2 + (z - anchor[2]) ** 2)
        margin = origin_offset + _TIE_TOLERANCE
        for i, position in enumerate(positions[trip]):
            chord = np.sqrt(
                (venues[0, position] - x) ** 2
                + (venues[1, position] - y) ** 2
                + (venues[2, position] - z) ** 2
            )
            radius = max(chord - _TIE_TOLERANCE, 0.0)

            # The venues before `start` are all within `radius`, and those from `stop` are not.
            start = np.searchsorted(anchor_distances, radius - margin)
            stop = np.searchsorted(anchor_distances, chord + margin)
            xs = venues[0, start:stop]
            ys = venues[1, start:stop]
            zs = venues[2, start:stop]
            nearer_count = start
            for j in range(stop - start):
                nearer_count += (xs[j] - x) ** 2 + (ys[j] - y) ** 2 + (zs[j] - z) ** 2 < radius**2

            chords[trip, i] = chord
            ranks[trip, i] = nearer_count + 1
    return chords, ranks
