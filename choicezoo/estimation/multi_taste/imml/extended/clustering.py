"""Starts for the iteration, from k-means on the persons' deviations in a fit with one taste.

Independent deviations explain how persons differ in single attributes. The leading principal
components show the differences that span several attributes, which only tastes can explain.
"""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from choicezoo.utils.typing import FloatArray

_EXPANSION = 2.0  # of the clusters' means, since the deviations are shrunk toward 0


def cluster_deviations(
    deviation: FloatArray,
    features: FloatArray,
    taste_count: int,
    start_count: int,
    rng: np.random.Generator,
) -> list[FloatArray]:
    """Cluster the persons `start_count` times, and return the tastes' offsets (taste, term).

    `deviation` is (person, term), and `features` (person, feature) are its standardized columns.
    The k-means objective is a poor guide to the best start, so the starts are kept diverse: they
    use different numbers of components, and no restarts.
    """
    left_vectors, singular_values, _ = np.linalg.svd(features - features.mean(axis=0), False)
    components = left_vectors * singular_values
    starts = []
    for component_count in np.linspace(2 * taste_count, taste_count, start_count).round():
        kmeans = KMeans(taste_count, n_init=1, random_state=rng.integers(2**31))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # duplicates
            labels = kmeans.fit_predict(components[:, : int(component_count)])
        is_member = labels == np.arange(taste_count)[:, None]
        starts.append(_EXPANSION * (is_member @ deviation) / is_member.sum(axis=1)[:, None].clip(1))
    return starts
