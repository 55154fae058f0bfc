"""Assign each draw of a model with segments or tastes to a posterior mode.

A mode is a region: the draws nearest to some chains' centers, under the best matching of labels.
A chain's draws within a region follow the posterior restricted to it, however rarely the chain
leaves the region. So a chain may start in one mode and end in another.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.stats import median_abs_deviation

from choicezoo.posterior.label_switching import find_consistent_order, match_components
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_DUPLICATE_DISTANCE = 1.0  # standard deviations, in every coefficient
_MIN_CHAIN_LENGTH = 100  # shorter chains cannot distinguish a mode from slow mixing
_WINDOWS_PER_CHAIN = 4
_MAX_CENTER_DRAWS = 200
_MIN_VARIANCE = 1e-12
_MIN_REGION_FRACTION = 0.1  # of one chain's draws
_MAX_CROSSING_RATE = 0.02  # per draw of the smaller region; above it, chains mix between the two

# The median and the robust variance of each coefficient, both of shape (component, term).
type ModeCenter = tuple[FloatArray, FloatArray]


def assign_modes(points: FloatArray) -> IntArray:
    """Return each draw's mode (chain, draw), numbered from 0.

    `points` (chain, draw, component, term) has the standardized coefficients.
    """
    if points.shape[1] < _MIN_CHAIN_LENGTH:
        return np.zeros(points.shape[:2], np.int64)

    centers: list[ModeCenter] = []
    for chain_points in points:
        window_centers = map(_compute_center, np.array_split(chain_points, _WINDOWS_PER_CHAIN))
        # A window in which the sampler was stuck at one point is no evidence of a mode.
        candidates = [center for center in window_centers if center[1].max() > _MIN_VARIANCE]
        if not candidates:
            continue

        # The window with the smallest variance is the least likely to span a jump between modes.
        center = min(candidates, key=lambda candidate: np.log(candidate[1]).sum())
        distances = [abs(_compute_z_scores(center[0], other)).max() for other in centers]
        if min(distances, default=np.inf) > _MAX_DUPLICATE_DISTANCE:
            centers.append(center)
    if len(centers) <= 1:
        return np.zeros(points.shape[:2], np.int64)

    # Twice the negative log density of each draw under a normal at each center, up to a constant.
    cost = np.array(
        [
            (_compute_z_scores(points, center) ** 2 + np.log(center[1])).sum(axis=(-2, -1))
            for center in centers
        ]
    )
    region_sizes = np.bincount(cost.argmin(axis=0).ravel(), minlength=len(centers))
    region = cost[region_sizes >= _MIN_REGION_FRACTION * points.shape[1]].argmin(axis=0)
    return _merge_connected_regions(region)


def _compute_center(chain_points: FloatArray) -> ModeCenter:
    """Return the median and the robust variance of the thinned and relabeled draws."""
    stride = -(-len(chain_points) // _MAX_CENTER_DRAWS)  # ceiling division
    chain_points = chain_points[::stride]
    order = find_consistent_order(chain_points)
    matched = np.take_along_axis(chain_points, order[..., None], axis=-2)
    sd = median_abs_deviation(matched, axis=0, scale="normal")
    return np.median(matched, axis=0), sd**2 + _MIN_VARIANCE


def _compute_z_scores(points: FloatArray, center: ModeCenter) -> FloatArray:
    """Return the deviations of `points` from `center` in standard deviations, after matching."""
    median, variance = center
    order = match_components(points, median, variance)
    matched = np.take_along_axis(points, order[..., None], axis=-2)
    return np.asarray((matched - median) / np.sqrt(variance))


def _merge_connected_regions(region: IntArray) -> IntArray:
    """Merge the regions (chain, draw) between which the chains cross frequently."""
    region_sizes = np.bincount(region.ravel())
    crossing_counts = np.zeros((len(region_sizes), len(region_sizes)))
    np.add.at(crossing_counts, (region[:, :-1], region[:, 1:]), 1)
    max_crossing_counts = _MAX_CROSSING_RATE * np.minimum.outer(region_sizes, region_sizes)
    is_connected = crossing_counts + crossing_counts.T > max_crossing_counts
    return np.asarray(connected_components(is_connected, directed=False)[1][region], np.int64)
