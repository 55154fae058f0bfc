"""Find the columns of a design matrix whose coefficients the choices can identify."""

from collections.abc import Container, Iterator

import numpy as np
from formulaic.parser.types import Term
from scipy.linalg import solve_triangular

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.formula import parse_utility
from choicezoo.design.matrix_operations import Matrix, compute_column_magnitudes
from choicezoo.design.model_matrix import ModelMatrixSpec
from choicezoo.utils.labels import format_values
from choicezoo.utils.typing import FloatArray, IntArray
from choicezoo.utils.warnings import IdentificationWarning, issue_warning

_MIN_RELATIVE_SCALE = 1e-14  # a column's root mean square, relative to its magnitude
_MIN_RESIDUAL_VARIANCE = 1e-11  # of a standardized column, given the basis
_MIN_LOADING = 1e-5
_MAX_LISTED_TERMS = 30


class ColumnBasis:
    """A growing set of linearly independent columns, kept by incremental Cholesky factorization.

    `gram` holds the second moments of the columns of `matrix`, from which only the column
    magnitudes are read. `column_indices` lists the accepted columns in the order of their addition.
    """

    def __init__(self, matrix: Matrix, gram: FloatArray) -> None:
        magnitude = compute_column_magnitudes(matrix)
        scale = np.sqrt(np.diag(gram))
        # A column that varies only by rounding error, such as a sum of shares, counts as constant.
        divisor = np.where(scale > _MIN_RELATIVE_SCALE * magnitude, scale, np.inf)
        self._correlation = gram / np.outer(divisor, divisor)
        self._cholesky = np.zeros_like(gram)
        self.column_indices: list[int] = []

    def _solve_cholesky(self, vector: FloatArray, trans: str = "N") -> FloatArray:
        cholesky = self._cholesky[: len(vector), : len(vector)]
        return np.asarray(solve_triangular(cholesky, vector, trans, lower=True, check_finite=False))

    def try_add_column(self, column: int) -> bool:
        """Add `column` if it is linearly independent of the basis, and return whether it was."""
        rank = len(self.column_indices)
        projection = self._solve_cholesky(self._correlation[self.column_indices, column])
        residual_variance = self._correlation[column, column] - projection @ projection
        if residual_variance > _MIN_RESIDUAL_VARIANCE:
            self._cholesky[rank, :rank] = projection
            self._cholesky[rank, rank] = np.sqrt(residual_variance)
            self.column_indices.append(column)
        return len(self.column_indices) > rank

    def find_collinear_columns(self, column: int) -> list[int]:
        """Return the basis columns of which `column` is a linear combination."""
        projection = self._solve_cholesky(self._correlation[self.column_indices, column])
        loadings = self._solve_cholesky(projection, "T")
        return [
            basis_column
            for basis_column, magnitude in zip(self.column_indices, abs(loadings), strict=True)
            if magnitude > _MIN_LOADING
        ]


def find_selector_columns(utility: str, spec: ModelMatrixSpec) -> set[int]:
    """Return the columns of `spec` whose terms come from a selector, and are not also named."""
    if "columns(" not in utility:
        return set()
    named_terms = set(parse_utility(utility, strict=False)[0])  # a selector is a placeholder here
    return {
        column
        for term, column_indices in spec.term_indices.items()
        if term not in named_terms
        for column in column_indices
    }


def _iter_unidentified_terms(
    basis: ColumnBasis,
    column_names: tuple[str, ...],
    spec: ModelMatrixSpec,
    reference_ranks: tuple[int, ...],
    optional_columns: Container[int] = (),
) -> Iterator[tuple[Term, int, list[str]]]:
    """Fill `basis` one formula term at a time, and yield each term that cannot be identified.

    Each item is the term, the index of its dependent column, and the names of the columns on which
    that one depends. The columns of such a term are removed from `basis` again, except that
    each dependent column in `optional_columns` is yielded separately and removes no other.
    """
    for term, column_indices in spec.term_indices.items():
        initial_rank = len(basis.column_indices)
        for column in sorted(column_indices, key=reference_ranks.__getitem__):
            if basis.try_add_column(column) or column_names[column] == INTERCEPT:
                continue
            if reference_ranks[column] and len(basis.column_indices) > initial_rank:
                continue  # a redundant reference level of a term that has other columns
            yield (
                term,
                column,
                [column_names[index] for index in basis.find_collinear_columns(column)],
            )
            if column not in optional_columns:
                del basis.column_indices[initial_rank:]
                break


def find_unidentified_terms(
    design: DesignMatrix, spec: ModelMatrixSpec, reference_ranks: tuple[int, ...]
) -> list[Term]:
    """Return the formula terms to remove so that `find_identified_columns` raises no error."""
    basis = ColumnBasis(design.matrix, design.gram)
    return [
        term for term, _, _ in _iter_unidentified_terms(basis, design.terms, spec, reference_ranks)
    ]


def find_identified_columns(
    design: DesignMatrix,
    spec: ModelMatrixSpec,
    reference_ranks: tuple[int, ...],
    keep_intercept: bool,
    utility: str,
) -> IntArray:
    """Return the sorted indices of the columns that are independent of the columns before them.

    Within a term, reference levels such as "brand[acme]" are tested last, in increasing order of
    `reference_ranks`, and are dropped if they are redundant. So is the intercept, unless
    `keep_intercept` is set. Redundant columns from a selector of `utility` are dropped with a
    warning. Any other redundant column raises `ValueError`.
    """
    basis = ColumnBasis(design.matrix, design.gram)
    column_names = design.terms
    selector_columns = find_selector_columns(utility, spec)
    omitted_terms = {}
    for term, column, collinear_names in _iter_unidentified_terms(
        basis, column_names, spec, reference_ranks, selector_columns
    ):
        if column not in selector_columns:
            raise _make_unidentified_error(design, column, collinear_names, str(term))
        omitted_terms[column_names[column]] = collinear_names
    if omitted_terms:
        _warn_of_omitted_terms(omitted_terms, design.is_binary)

    column_indices = basis.column_indices
    if column_indices and keep_intercept and INTERCEPT in column_names:
        column_indices.append(column_names.index(INTERCEPT))
    return np.unique(np.array(column_indices, np.int64))


def _warn_of_omitted_terms(omitted_terms: dict[str, list[str]], is_binary: bool) -> None:
    """Warn of `omitted_terms`, which maps each term to those of which it is a combination."""
    names_by_cause: dict[str, list[str]] = {}
    for name, collinear_names in omitted_terms.items():
        cause = "constant" if is_binary else "constant within every task"
        if set(collinear_names) - {INTERCEPT}:
            cause = f"collinear with {format_values(collinear_names, 4)}"
        names_by_cause.setdefault(cause, []).append(name)

    descriptions = [
        f"{format_values(names, _MAX_LISTED_TERMS)} ({cause})"
        for cause, names in names_by_cause.items()
    ]
    if len(descriptions) > _MAX_LISTED_TERMS:
        descriptions[_MAX_LISTED_TERMS:] = ["and more"]
    issue_warning(
        f"These data cannot identify {len(omitted_terms):,} of the terms from columns(...), so the "
        f"model omits {'; '.join(descriptions)}. An omitted term has the coefficient 0 in "
        "predictions. To avoid this warning, subtract those terms in the utility.",
        IdentificationWarning,
    )


def _make_unidentified_error(
    design: DesignMatrix, column: int, collinear_names: list[str], term_text: str
) -> ValueError:
    if collinear_names:
        cause = f"is a linear combination of {format_values(collinear_names, 8)}"
        remedy = "Remove one of them."
        if INTERCEPT in collinear_names:
            remedy += " To remove the intercept, start with '0 +'."
    elif not design.get_columns(column).any():
        cause = "is 0 on every available row"
        remedy = "Remove it. For an alternative-specific term, write I(x * (alt == 'label'))."
    else:
        cause = "is the same for every alternative of a task, so it cancels from a logit"
        remedy = f"Remove it, or interact it with something that varies, as in 'alt:{term_text}'."
    return ValueError(f"Term {design.terms[column]!r} cannot be identified: it {cause}. {remedy}")
