"""Operations on a design matrix that is stored dense, or as a CSR array if large and sparse."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

type Matrix = FloatArray | csr_array

MAX_DENSE_ELEMENTS = 2_000_000  # a design of up to this size is always dense
_MAX_SPARSE_DENSITY = 1 / 16  # above it, dense kernels and dense products are faster


def should_be_sparse(row_count: int, column_count: int, nonzeros_per_row: float) -> bool:
    """Return whether a matrix of this shape and density should be stored as a CSR array."""
    is_large = row_count * column_count > MAX_DENSE_ELEMENTS
    return is_large and nonzeros_per_row <= _MAX_SPARSE_DENSITY * column_count


def to_dense(matrix: Matrix) -> FloatArray:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())


def count_nonzeros_per_row(matrix: Matrix) -> float:
    """Return the mean number of nonzero elements in a row."""
    nonzero_count = (
        np.count_nonzero(matrix) if isinstance(matrix, np.ndarray) else matrix.count_nonzero()
    )
    return float(nonzero_count / matrix.shape[0])


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate vertically. The result is sparse if any of `matrices` is."""
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.vstack(matrices)
    return sparse.vstack([csr_array(matrix) for matrix in matrices], format="csr")


def pad_with_zeros(matrix: Matrix, row_count: int = 0, column_count: int = 0) -> Matrix:
    """Append `row_count` rows and `column_count` columns of zeros."""
    if isinstance(matrix, np.ndarray):
        return np.pad(matrix, [(0, row_count), (0, column_count)])
    padded = matrix.copy()
    padded.resize(matrix.shape[0] + row_count, matrix.shape[1] + column_count)
    return padded


def compute_column_extrema(matrix: Matrix) -> tuple[FloatArray, FloatArray]:
    """Return each column's minimum and maximum."""
    return to_dense(matrix.min(axis=0)), to_dense(matrix.max(axis=0))


def compute_column_magnitudes(matrix: Matrix) -> FloatArray:
    """Return each column's largest absolute value."""
    return np.asarray(np.abs(compute_column_extrema(matrix)).max(axis=0))


def has_two_values(matrix: Matrix, columns: IntArray) -> BoolArray:
    """Return whether each of `columns` contains only its minimum and its maximum."""
    column_values = _iter_column_values(matrix, columns)
    flags = [np.isin(values, [values.min(), values.max()]).all() for values in column_values]
    return np.array(flags, bool)


def _iter_column_values(matrix: Matrix, columns: IntArray) -> Iterator[FloatArray]:
    """Yield the values that occur in each of `columns`, in any order and multiplicity."""
    if isinstance(matrix, np.ndarray):
        yield from (matrix[:, column] for column in columns)
        return
    csc_matrix = matrix.tocsc()
    for column in columns:
        values = csc_matrix.data[csc_matrix.indptr[column] : csc_matrix.indptr[column + 1]]
        yield values if len(values) == matrix.shape[0] else np.append(values, 0.0)


def compute_weighted_gram(matrix: Matrix, weight: FloatArray) -> FloatArray:
    """Return the sum over rows of `weight` times the row's outer product."""
    if not isinstance(matrix, np.ndarray) and (
        matrix.nnz > _MAX_SPARSE_DENSITY * matrix.shape[0] * matrix.shape[1]
    ):
        matrix = matrix.toarray()
    return to_dense((matrix.T * weight) @ matrix)


def compute_squared_deviations(
    matrix: Matrix, center: FloatArray, weight: FloatArray
) -> FloatArray:
    """Return each column's weighted sum of squared deviations from `center`."""
    if isinstance(matrix, np.ndarray):
        return np.asarray(weight @ (matrix - center) ** 2)
    entry_weight = weight[offsets_to_group_indices(matrix.indptr)]
    squares = entry_weight * (matrix.data - center[matrix.indices]) ** 2
    # Both sums add in row order, so the zeros' weight is exactly 0 in a column without zeros.
    zero_weight = weight.cumsum()[-1] - np.bincount(matrix.indices, entry_weight, len(center))
    return np.asarray(np.bincount(matrix.indices, squares, len(center)) + zero_weight * center**2)


def compute_share_above(matrix: Matrix, threshold: FloatArray, weight: FloatArray) -> FloatArray:
    """Return each column's weighted share of rows above its `threshold`."""
    if isinstance(matrix, np.ndarray):
        return np.asarray(weight @ (matrix > threshold) / weight.sum())
    entry_threshold = threshold[matrix.indices]
    # The change in the indicator at each stored entry, relative to an implicit zero.
    changes = (matrix.data > entry_threshold).astype(float) - (entry_threshold < 0)
    totals = np.bincount(
        matrix.indices, weight[offsets_to_group_indices(matrix.indptr)] * changes, len(threshold)
    )
    return np.asarray((threshold < 0) + totals / weight.sum())


def compute_within_task_gram(
    rows: csr_array, task_offsets: IntArray, weight: FloatArray
) -> FloatArray:
    """Return the sum over tasks of `weight` times the covariance of the task's `rows`.

    A column is centered explicitly only in the tasks where most of its values are nonzero, which
    at most doubles the entries. Elsewhere its squared mean is under half of its mean square, so
    subtracting that loses no precision.
    """
    task = offsets_to_group_indices(task_offsets)
    sizes = np.diff(task_offsets)
    averaging = csr_array((1 / sizes[task], np.arange(len(task)), task_offsets))
    is_mostly_nonzero = averaging @ (rows != 0) > 0.5

    # Subtracting the first row leaves exactly 0 in a column that is constant within the task.
    rows = rows - (rows[task_offsets[:-1]] * is_mostly_nonzero)[task]
    means = averaging @ rows
    subtracted_means = means * is_mostly_nonzero
    gram = compute_weighted_gram(rows - subtracted_means[task], (weight / sizes)[task])
    return gram - compute_weighted_gram(means - subtracted_means, weight)
