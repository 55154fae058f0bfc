"""The map from standard normal noise to each person's approximate posterior, and its gradient.

Approximate a person's log-likelihood by the quadratic h'b - b'Hb / 2, and let the population be
normal with a given mean and precision. With the Cholesky factorization R R' = H + precision, and
V = inverse(R),

    b = mean + V' (V (h - H mean) + noise).

Under that approximation, the posterior of the noise is standard normal for any population
parameters. NUTS samples the noise, and simulated likelihood draws it. Both include the Jacobian, so
a poor approximation reduces only the efficiency.

Here each lane is a person, and a pack is SIMD_WIDTH consecutive persons. The arrays are:

mean       (person, k, 1, term), with a first axis of length 1 if all persons share it
precision  (k, term, term), or (k, 1, term) if it is diagonal
quadratic  (k, pack, term + 1, term, lane): the rows of H, then h
noise      (person, k, draw, term)

Within one pack, a vector has the shape (term, lane) and a matrix the shape (term, term, lane).
"""

import numpy as np

from choicezoo.likelihood.numba.jit import jit_entry_point, jit_inline
from choicezoo.likelihood.numba.simd import (
    SIMD_WIDTH,
    Lanes,
    allocate_aligned,
    load_lanes,
    reduce_sum,
    simd_log,
    simd_splat,
    simd_sqrt,
    store_lanes,
)
from choicezoo.utils.typing import FloatArray


def pack_quadratics(negative_hessian: FloatArray, linear_term: FloatArray) -> FloatArray:
    """Pack H (person, k, term, term) and h (person, k, term) into the `quadratic` layout."""
    stacked = np.concatenate([negative_hessian, linear_term[:, :, None]], axis=2)
    stacked = np.pad(stacked, [(0, -len(stacked) % SIMD_WIDTH), (0, 0), (0, 0), (0, 0)])
    return stacked.reshape(-1, SIMD_WIDTH, *stacked.shape[1:]).transpose(2, 0, 3, 4, 1).copy()


@jit_inline
def _gather_means(mean: FloatArray, pack: int, k: int, output: FloatArray) -> None:
    """Copy the population mean of each person in `pack` to `output` (term, lane)."""
    if len(mean) > 1:
        _gather_persons(mean, pack, k, 0, output)
    else:
        for term in range(len(output)):
            store_lanes(output, term, simd_splat(mean[0, k, 0, term]))


@jit_inline
def _gather_persons(source: FloatArray, pack: int, k: int, draw: int, output: FloatArray) -> None:
    """Copy source[person, k, draw] to `output` (term, lane), with 0 in the padding lanes."""
    for lane in range(SIMD_WIDTH):
        person = pack * SIMD_WIDTH + lane
        for term in range(len(output)):
            output[term, lane] = source[person, k, draw, term] if person < len(source) else 0.0


@jit_inline
def _scatter_persons(source: FloatArray, pack: int, k: int, draw: int, output: FloatArray) -> None:
    """Copy `source` (term, lane) to output[person, k, draw], skipping the padding lanes."""
    for lane in range(min(SIMD_WIDTH, len(output) - pack * SIMD_WIDTH)):
        for term in range(len(source)):
            output[pack * SIMD_WIDTH + lane, k, draw, term] = source[term, lane]


@jit_inline
def _multiply_matrix(
    matrix: FloatArray,
    vector: FloatArray,
    output: FloatArray,
    row_count: int,
    is_lower: bool = True,
) -> None:
    """Set output = matrix @ vector, for the first `row_count` rows.

    Four rows are accumulated at a time, because a single sum is bound by the latency of addition.
    So a lower triangular `matrix` must store zeros on its first three superdiagonals.
    """
    size = len(vector)
    for i in range(0, row_count - 3, 4):
        sum_0 = sum_1 = sum_2 = sum_3 = simd_splat(0.0)
        for j in range(i + 4 if is_lower else size):
            element = load_lanes(vector, j)
            index = i * size + j
            sum_0 += load_lanes(matrix, index) * element
            sum_1 += load_lanes(matrix, index + size) * element
            sum_2 += load_lanes(matrix, index + 2 * size) * element
            sum_3 += load_lanes(matrix, index + 3 * size) * element
        _store_four_sums(output, i, sum_0, sum_1, sum_2, sum_3)

    for i in range(row_count - row_count % 4, row_count):
        row_sum = simd_splat(0.0)
        for j in range(i + 1 if is_lower else size):
            row_sum += load_lanes(matrix, i * size + j) * load_lanes(vector, j)
        store_lanes(output, i, row_sum)


@jit_inline
def _multiply_transpose(
    matrix: FloatArray, vector: FloatArray, output: FloatArray, row_count: int
) -> None:
    """Set output = matrix' @ vector, for the first `row_count` rows of a lower triangular matrix.

    As in `_multiply_matrix`, the first three superdiagonals must store zeros.
    """
    size = len(vector)
    for j in range(0, row_count - 3, 4):
        sum_0 = sum_1 = sum_2 = sum_3 = simd_splat(0.0)
        for i in range(j, row_count):
            element = load_lanes(vector, i)
            index = i * size + j
            sum_0 += load_lanes(matrix, index) * element
            sum_1 += load_lanes(matrix, index + 1) * element
            sum_2 += load_lanes(matrix, index + 2) * element
            sum_3 += load_lanes(matrix, index + 3) * element
        _store_four_sums(output, j, sum_0, sum_1, sum_2, sum_3)

    for j in range(row_count - row_count % 4, row_count):
        column_sum = simd_splat(0.0)
        for i in range(j, row_count):
            column_sum += load_lanes(matrix, i * size + j) * load_lanes(vector, i)
        store_lanes(output, j, column_sum)


@jit_inline
def _store_four_sums(
    output: FloatArray, index: int, sum_0: Lanes, sum_1: Lanes, sum_2: Lanes, sum_3: Lanes
) -> None:
    store_lanes(output, index, sum_0)
    store_lanes(output, index + 1, sum_1)
    store_lanes(output, index + 2, sum_2)
    store_lanes(output, index + 3, sum_3)


@jit_inline
def _compute_score(quadratic: FloatArray, mean: FloatArray, output: FloatArray) -> None:
    """Set output = h - H mean, the gradient of the approximate log-likelihood at `mean`."""
    size = len(mean)
    _multiply_matrix(quadratic, mean, output, size, False)
    for i in range(size):
        store_lanes(output, i, load_lanes(quadratic, size * size + i) - load_lanes(output, i))


@jit_inline
def _compute_inverse_cholesky(
    quadratic: FloatArray,
    precision: FloatArray,
    inverse_factor: FloatArray,
    factor_row: FloatArray,
    scratch: FloatArray,
    log_det: FloatArray,
) -> None:
    """Set `inverse_factor` to V, and add log det V to `log_det` (lane).

    V is built one row at a time. With A = H + precision,

        R[i, :i] = V[:i, :i] A[i, :i]
        V[i, i]  = 1 / sqrt(A[i, i] - R[i, :i]' R[i, :i])
        V[i, :i] = -V[i, i] V[:i, :i]' R[i, :i].

    `factor_row` and `scratch` are work vectors.
    """
    size = len(factor_row)
    is_dense = len(precision) > 1
    for i in range(size):
        for j in range(i):
            element = load_lanes(quadratic, i * size + j) + (precision[i, j] if is_dense else 0.0)
            store_lanes(scratch, j, element)
        _multiply_matrix(inverse_factor, scratch, factor_row, i)

        pivot = load_lanes(quadratic, i * size + i) + precision[i if is_dense else 0, i]
        for j in range(i):
            pivot -= load_lanes(factor_row, j) * load_lanes(factor_row, j)
        diagonal = 1.0 / simd_sqrt(pivot)

        _multiply_transpose(inverse_factor, factor_row, scratch, i)
        for j in range(i):
            store_lanes(inverse_factor, i * size + j, load_lanes(scratch, j) * (0.0 - diagonal))
        store_lanes(inverse_factor, i * size + i, diagonal)
        for j in range(i + 1, min(i + 4, size)):  # the superdiagonals that the products read
            store_lanes(inverse_factor, i * size + j, simd_splat(0.0))
        store_lanes(log_det, 0, load_lanes(log_det, 0) + simd_log(diagonal))


@jit_entry_point
def transform_noise(
    mean: FloatArray, precision: FloatArray, quadratic: FloatArray, noise: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute b = mean + V' (V (h - H mean) + noise) for every person, k and draw.

    Return b with the shape of `noise`, each person's log Jacobian determinant (log det V, summed
    over k), and V with the shape (k, pack, term, term, lane) for `backpropagate_whitening`.
    """
    vector_count = len(quadratic)
    pack_count = quadratic.shape[1]
    term_count = mean.shape[3]
    coef = np.empty(noise.shape)
    log_det = np.zeros((pack_count, SIMD_WIDTH))
    inverse_factors = allocate_aligned((vector_count, pack_count, term_count, term_count), False)
    whitened_score = allocate_aligned((term_count,), False)
    scratch = allocate_aligned((term_count,), False)
    pack_coef = allocate_aligned((term_count,), False)
    pack_mean = allocate_aligned((term_count,), False)

    for k in range(vector_count):
        for pack in range(pack_count):
            _gather_means(mean, pack, k, pack_mean)
            inverse_factor = inverse_factors[k, pack]
            _compute_inverse_cholesky(
                quadratic[k, pack], precision[k], inverse_factor, scratch, pack_coef, log_det[pack]
            )
            _compute_score(quadratic[k, pack], pack_mean, scratch)
            _multiply_matrix(inverse_factor, scratch, whitened_score, term_count)

            for draw in range(noise.shape[2]):
                _gather_persons(noise, pack, k, draw, scratch)
                for i in range(term_count):
                    store_lanes(scratch, i, load_lanes(scratch, i) + load_lanes(whitened_score, i))
                _multiply_transpose(inverse_factor, scratch, pack_coef, term_count)
                for i in range(term_count):
                    store_lanes(pack_coef, i, load_lanes(pack_coef, i) + load_lanes(pack_mean, i))
                _scatter_persons(pack_coef, pack, k, draw, coef)
    return coef, log_det.ravel()[: len(noise)], inverse_factors


@jit_entry_point
def backpropagate_whitening(
    mean: FloatArray,
    precision: FloatArray,
    quadratic: FloatArray,
    noise: FloatArray,
    inverse_factors: FloatArray,
    d_coef: FloatArray,
    d_log_det: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Backpropagate `d_coef` and `d_log_det` through `transform_noise`.

    Return d_mean, d_precision and d_noise, with the shapes of the inputs. Let T keep the lower
    triangle of a matrix and halve its diagonal. With a = V d_coef, and summing over draws,

        d_noise     = a
        d_mean      = d_coef - H V' a
        d_precision = symmetric part of -V' (T(noise a') + d_log_det I / 2 + V (h - H mean) a') V.
    """
    vector_count = len(quadratic)
    pack_count = quadratic.shape[1]
    term_count = mean.shape[3]
    d_mean = np.zeros(mean.shape)
    d_precision = np.zeros(precision.shape)
    d_noise = np.empty(noise.shape)

    # Three work vectors serve the loop over draws, and are then reused under other names.
    pack_d_noise = allocate_aligned((term_count,), False)
    pack_d_coef = allocate_aligned((term_count,), False)
    pack_noise = allocate_aligned((term_count,), False)
    scratch = pack_d_noise
    solved_d_coef = pack_d_coef  # inverse(H + precision) d_coef_sum
    mode_shift = pack_noise  # the person's posterior mode minus the mean

    d_coef_sum = allocate_aligned((term_count,), False)
    # (T(noise a') + d_log_det I / 2) V, which is lower triangular.
    triangle = allocate_aligned((term_count, term_count), False)
    half_d_log_det = np.empty(SIMD_WIDTH)

    for k in range(vector_count):
        for pack in range(pack_count):
            inverse_factor = inverse_factors[k, pack]
            pack_quadratic = quadratic[k, pack]
            for lane in range(SIMD_WIDTH):
                person = pack * SIMD_WIDTH + lane
                half_d_log_det[lane] = d_log_det[person] / 2 if person < len(noise) else 0.0
            for i in range(term_count):
                store_lanes(d_coef_sum, i, simd_splat(0.0))
                for j in range(i + 1):
                    index = i * term_count + j
                    element = load_lanes(half_d_log_det, 0) * load_lanes(inverse_factor, index)
                    store_lanes(triangle, index, element)

            for draw in range(noise.shape[2]):
                _gather_persons(d_coef, pack, k, draw, pack_d_coef)
                _gather_persons(noise, pack, k, draw, pack_noise)
                _multiply_matrix(inverse_factor, pack_d_coef, pack_d_noise, term_count)
                _scatter_persons(pack_d_noise, pack, k, draw, d_noise)
                for j in range(term_count):
                    element = load_lanes(d_coef_sum, j) + load_lanes(pack_d_coef, j)
                    store_lanes(d_coef_sum, j, element)
                    prefix_sum = simd_splat(0.0)
                    for i in range(j, term_count):
                        index = i * term_count + j
                        product = load_lanes(pack_d_noise, i) * load_lanes(inverse_factor, index)
                        increment = load_lanes(pack_noise, i) * (prefix_sum + 0.5 * product)
                        store_lanes(triangle, index, load_lanes(triangle, index) + increment)
                        prefix_sum += product

            _multiply_matrix(inverse_factor, d_coef_sum, scratch, term_count)
            _multiply_transpose(inverse_factor, scratch, solved_d_coef, term_count)

            _gather_means(mean, pack, k, scratch)
            _compute_score(pack_quadratic, scratch, mode_shift)
            _multiply_matrix(inverse_factor, mode_shift, scratch, term_count)
            _multiply_transpose(inverse_factor, scratch, mode_shift, term_count)

            # Accumulate d_precision, and leave each person's d_mean in `scratch`.
            _multiply_matrix(pack_quadratic, solved_d_coef, scratch, term_count, False)
            for i in range(term_count):
                store_lanes(scratch, i, load_lanes(d_coef_sum, i) - load_lanes(scratch, i))
                for j in range(term_count) if precision.shape[1] > 1 else range(i, i + 1):
                    element = load_lanes(mode_shift, i) * load_lanes(solved_d_coef, j)
                    for row in range(max(i, j), term_count):
                        factor_element = load_lanes(inverse_factor, row * term_count + i)
                        element += factor_element * load_lanes(triangle, row * term_count + j)
                    d_precision[k, min(i, precision.shape[1] - 1), j] -= reduce_sum(element) / 2
                    d_precision[k, min(j, precision.shape[1] - 1), i] -= reduce_sum(element) / 2

            if len(mean) > 1:
                _scatter_persons(scratch, pack, k, 0, d_mean)
            else:
                for i in range(term_count):
                    d_mean[0, k, 0, i] += reduce_sum(load_lanes(scratch, i))
    return d_mean, d_precision, d_noise
