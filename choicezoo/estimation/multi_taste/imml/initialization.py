"""Initialization step of IMML, by two-stage k-means.

The first stage clusters the items to which each person responded positively. A ridge logit is
fitted to each of those clusters, and the second stage clusters the logits' coefficients.
"""

import warnings

import numpy as np
from sklearn import config_context
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score, pairwise_distances, silhouette_score

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.estimation.multi_taste.imml.binary_logit import SparseBinaryData, fit_ridge_logits
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray, IntArray

_MIN_CLUSTERED_RESPONSES = 4
_MAX_CLUSTERED_RESPONSES = 500  # of one person, to which k-means is fitted
_LOGITS_PER_CHUNK = 32
_DUPLICATE_RAND_INDEX = 0.9  # the adjusted Rand index from which two clusterings count as the same


def _cluster_positive_responses(data: SparseBinaryData, person: int, seed: int) -> IntArray:
    """Return k-means labels of one person's positive responses, choosing k by silhouette score."""
    rows = data.rows
    start, stop = np.searchsorted(data.positive_indices, rows.person_offsets[person : person + 2])
    person_rows = data.positive_indices[start:stop]
    x = data.design.dense_matrix[rows.item_index[person_rows]] / data.term_range
    labels = np.zeros(len(person_rows), np.int64)
    best_score = -np.inf
    if len(person_rows) < _MIN_CLUSTERED_RESPONSES:
        return labels

    sample = np.random.default_rng(seed).permutation(len(person_rows))[:_MAX_CLUSTERED_RESPONSES]
    distances = pairwise_distances(x[sample])
    weight = rows.weight[person_rows[sample]]
    item_count = len(np.unique(rows.item_index[person_rows[sample]]))
    max_cluster_count = min(data.taste_count, len(sample) // 2, item_count)
    for cluster_count in range(2, max_cluster_count + 1):
        kmeans = KMeans(cluster_count, n_init=2, random_state=seed)
        kmeans = kmeans.fit(x[sample], sample_weight=weight)
        if not kmeans.labels_.any():  # all items have the same attributes
            break
        score = silhouette_score(distances, kmeans.labels_, metric="precomputed")
        if score > best_score:
            labels = kmeans.predict(x)
            best_score = score
    return labels


def _fit_individual_tastes(data: SparseBinaryData, seed: int) -> tuple[FloatArray, IntArray]:
    """Run steps 2 to 8 of the algorithm: fit a ridge logit to each cluster of each person.

    Return the range-scaled coefficients (cluster, term), without the intercept unless it is the
    only term, and the cluster index of each positive response.
    """
    design = data.design
    positive_rows = data.positive_indices
    term_range = data.term_range
    label = np.zeros(len(data.person), np.int64)
    label[positive_rows] = np.concatenate(
        [_cluster_positive_responses(data, person, seed) for person in range(len(design.persons))]
    )

    response_keys = data.person[positive_rows] * data.taste_count + label[positive_rows]
    cluster_keys, cluster_index = np.unique(response_keys, return_inverse=True)
    is_attribute = np.array([term != INTERCEPT for term in design.terms])
    precision = np.diag(is_attribute * term_range**2) + data.prior_precision

    def fit_chunk(keys: IntArray) -> FloatArray:
        person, target_label = np.divmod(keys, data.taste_count)
        start = np.zeros((len(keys), len(term_range)))
        return fit_ridge_logits(
            data.rows, label, person, target_label, start, precision, design.robust_moments.gram
        )

    chunks = np.array_split(cluster_keys, len(cluster_keys) // _LOGITS_PER_CHUNK + 1)
    coef = np.concatenate(map_in_threads(fit_chunk, chunks))
    feature_mask = is_attribute if is_attribute.any() else ~is_attribute
    return (coef * term_range)[:, feature_mask], cluster_index


def generate_initial_assignments(
    data: SparseBinaryData, start_count: int, rng: np.random.Generator
) -> list[IntArray]:
    """Run the k-means of step 9 `start_count` times.

    For each distinct clustering, return the taste of each positive response.
    """
    clusterings: list[IntArray] = []
    skip_validation = config_context(assume_finite=True, skip_parameter_validation=True)
    with warnings.catch_warnings(), skip_validation:
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct points than clusters
        cluster_coef, cluster_index = _fit_individual_tastes(data, int(rng.integers(2**31)))
        for seed in rng.integers(2**31, size=start_count):
            labels = KMeans(data.taste_count, n_init=3, random_state=seed).fit_predict(cluster_coef)
            if all(
                adjusted_rand_score(labels, previous_labels) < _DUPLICATE_RAND_INDEX
                for previous_labels in clusterings
            ):
                clusterings.append(labels)
    return [labels[cluster_index].astype(np.int64) for labels in clusterings]
