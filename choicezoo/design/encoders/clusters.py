"""Cluster the items by their attributes, and interact every term with the item's cluster."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances, silhouette_score
from threadpoolctl import threadpool_limits

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.identification import ColumnBasis
from choicezoo.design.model_matrix import MAX_TERMS
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_CANDIDATE_CLUSTER_COUNT = 10
_KMEANS_START_COUNT = 10
_MAX_SILHOUETTE_ITEMS = 3000  # the silhouette needs the distance between each pair of items
_ROUNDING_DECIMALS = 9  # so that rounding errors do not break ties


class ItemClustering(NamedTuple):
    """A k-means clustering of the items.

    Attributes
    ----------
    columns : (column,)
        The indices of the terms that are item attributes.
    scale : (column,)
        The unit of distance of each of those terms.
    centers : (cluster, column)
        The cluster centers in the user's units, in decreasing order of cluster size.
    silhouette
        The silhouette score for each cluster count that was tried.
    """

    columns: IntArray
    scale: FloatArray
    centers: FloatArray
    silhouette: pd.Series

    def assign_clusters(self, matrix: FloatArray) -> IntArray:
        """Return the index of the nearest center for each row of `matrix`, of shape (row, term)."""
        squared_distance = cdist(
            matrix[:, self.columns] / self.scale, self.centers / self.scale, "sqeuclidean"
        )
        return np.asarray(squared_distance.round(_ROUNDING_DECIMALS).argmin(axis=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class ClusterEncoder(FormulaEncoder):
    """An encoder with terms such as `cluster[1]:price`, which are 0 outside their cluster.

    Attributes
    ----------
    clusters
        The clustering of the training items.
    cluster_term_pairs : (term, 2)
        For each identified interaction, its cluster index and its index into `formula_terms`.
    formula_terms
        The terms of the formula, before the interaction with the clusters.
    item_clusters
        The cluster of each training item, numbered from 1.
    """

    clusters: ItemClustering
    cluster_term_pairs: IntArray
    formula_terms: tuple[str, ...]
    item_clusters: pd.Series

    @classmethod
    def from_encoder(
        cls, encoder: FormulaEncoder, design: DesignMatrix, cluster_count: int | None, seed: int
    ) -> tuple[Self, DesignMatrix]:
        """Cluster the items of a binary `design`, and return the encoder and the new design.

        With `cluster_count=None`, the count with the highest silhouette score is used.
        """
        design = design.deduplicate_rows()
        # One thread fixes the order of summation. `limit_blas_threads` can miss KMeans's OpenMP.
        with threadpool_limits(1):
            return cls._from_clusters(encoder, design, _fit_clusters(design, cluster_count, seed))

    def get_state(self) -> dict[str, Any]:
        """Return the clustering, under keys that are part of the saved-file format."""
        return {
            "columns": self.clusters.columns,
            "unit": self.clusters.scale,
            "centres": self.clusters.centers,
            "silhouette": self.clusters.silhouette.to_dict(),
        }

    @classmethod
    def from_state(
        cls, encoder: FormulaEncoder, design: DesignMatrix, state: dict[str, Any]
    ) -> tuple[Self, DesignMatrix]:
        """Rebuild the encoder and its design from the `state` that `get_state` returned."""
        silhouette = pd.Series(state["silhouette"], name="silhouette").rename_axis("clusters")
        clusters = ItemClustering(state["columns"], state["unit"], state["centres"], silhouette)
        return cls._from_clusters(encoder, design.deduplicate_rows(), clusters)

    @classmethod
    def _from_clusters(
        cls, encoder: FormulaEncoder, design: DesignMatrix, clusters: ItemClustering
    ) -> tuple[Self, DesignMatrix]:
        """Keep, for each cluster, the terms that are linearly independent on its rows."""
        row_cluster = clusters.assign_clusters(design.dense_matrix)
        row_weight = np.bincount(design.unique_row_index, design.weight)

        cluster_term_pairs = []
        for cluster in np.unique(row_cluster):
            is_member = row_cluster == cluster
            matrix = design.dense_matrix[is_member]
            weight = row_weight[is_member] / row_weight[is_member].sum()
            basis = ColumnBasis(matrix, (matrix.T * weight) @ matrix)
            for term_index in range(len(design.terms)):
                if basis.try_add_column(term_index):
                    cluster_term_pairs.append((cluster, term_index))

        item_clusters = row_cluster[_get_item_rows(design)] + 1
        cluster_encoder = cls(
            **vars(encoder),
            clusters=clusters,
            cluster_term_pairs=np.array(cluster_term_pairs),
            formula_terms=design.terms,
            item_clusters=pd.Series(item_clusters, design.alts, name="cluster"),
        )
        return cluster_encoder, cluster_encoder._build_interactions(design)

    def get_term_columns(self) -> list[tuple[str, ...]]:
        term_columns = super().get_term_columns()
        return [term_columns[term_index] for term_index in self.cluster_term_pairs[:, 1]]

    def transform(self, data: ChoiceData) -> DesignMatrix:
        return self._build_interactions(super().transform(data).deduplicate_rows())

    def _build_interactions(self, design: DesignMatrix) -> DesignMatrix:
        """Replace the terms of `design` with their interactions with the clusters."""
        cluster_indices, term_indices = self.cluster_term_pairs.T
        matrix = np.take(design.dense_matrix, term_indices, axis=1)
        matrix *= self.clusters.assign_clusters(design.dense_matrix)[:, None] == cluster_indices
        terms = tuple(
            f"cluster[{cluster + 1}]:{self.formula_terms[term_index]}"
            for cluster, term_index in self.cluster_term_pairs
        )
        return replace(design, terms=terms, matrix=matrix)


def _get_item_rows(design: DesignMatrix) -> IntArray:
    """Return, for each item, the unique row of its first task."""
    return design.unique_row_index[np.unique(design.alt, return_index=True)[1]]


def _fit_clusters(design: DesignMatrix, cluster_count: int | None, seed: int) -> ItemClustering:
    """Run k-means on the terms that vary between items and are constant within each item."""
    item_values = design.dense_matrix[_get_item_rows(design)]
    unique_row_count = len(design.dense_matrix)
    pair_codes = np.unique(design.alt * unique_row_count + design.unique_row_index)
    item, unique_row = np.divmod(pair_codes, unique_row_count)
    is_item_attribute = [
        np.array_equal(design.dense_matrix[unique_row, column], item_values[item, column])
        for column in range(item_values.shape[1])
    ]
    columns = np.flatnonzero(np.array(is_item_attribute) & (np.ptp(item_values, axis=0) > 0))
    if not len(columns):
        raise ValueError(
            "ClusterLogit clusters items by their attributes, but the utility has no term that "
            "differs between items and is the same for every person. Add one, or fit MNL."
        )

    # A two-valued term is scaled to a step of 1. Any other is scaled to a standard deviation of
    # 0.5, which is that of a balanced indicator.
    attributes = item_values[:, columns]
    minimum = attributes.min(axis=0)
    maximum = attributes.max(axis=0)
    is_two_valued = ((attributes == minimum) | (attributes == maximum)).all(axis=0)
    scale = np.where(is_two_valued, maximum - minimum, 2 * attributes.std(axis=0))
    points = ((attributes - minimum) / scale).round(_ROUNDING_DECIMALS)

    candidate_counts = _get_candidate_counts(
        cluster_count, len(np.unique(points, axis=0)), len(points), len(design.terms)
    )
    fits = [
        KMeans(candidate_count, n_init=_KMEANS_START_COUNT, random_state=seed).fit(points)
        for candidate_count in candidate_counts
    ]
    silhouette = pd.Series(
        _compute_silhouettes(points, [fit.labels_ for fit in fits], seed),
        pd.Index(candidate_counts, name="clusters"),
        name="silhouette",
    )

    best_fit = fits[int(silhouette.fillna(-1).argmax())]
    size_order = np.argsort(-np.bincount(best_fit.labels_), kind="stable")
    centers = minimum + scale * best_fit.cluster_centers_[size_order]
    return ItemClustering(columns, scale, centers, silhouette)


def _get_candidate_counts(
    cluster_count: int | None, distinct_item_count: int, item_count: int, term_count: int
) -> list[int]:
    """Return the cluster counts to try, after validating `cluster_count` against the data."""
    if cluster_count is not None and cluster_count > distinct_item_count:
        raise ValueError(
            f"clusters={cluster_count}, but the items have only {distinct_item_count:,} distinct "
            "sets of attributes. Ask for fewer clusters."
        )

    min_count = cluster_count or 2
    if min_count * term_count > MAX_TERMS:
        raise ValueError(
            f"{min_count} clusters of {term_count:,} terms make {min_count * term_count:,}, and "
            f"the limit is {MAX_TERMS:,}. Use fewer clusters, or fewer terms: see "
            "cz.attributes.select."
        )

    max_count = min(
        _MAX_CANDIDATE_CLUSTER_COUNT, distinct_item_count, item_count - 1, MAX_TERMS // term_count
    )
    max_count = max(2, max_count)
    return list(range(2, max_count + 1)) if cluster_count is None else [cluster_count]


def _compute_silhouettes(points: FloatArray, labelings: list[IntArray], seed: int) -> list[float]:
    """Return the silhouette score of each labeling, on a random sample of `points`.

    The score is NaN where it is undefined: for a single cluster, or for one item per cluster.
    """
    sample = np.random.default_rng(seed).permutation(len(points))[:_MAX_SILHOUETTE_ITEMS]
    distance = pairwise_distances(points[sample])
    return [
        float(silhouette_score(distance, labels[sample], metric="precomputed"))
        if 1 < len(np.unique(labels[sample])) < len(sample)
        else np.nan
        for labels in labelings
    ]
