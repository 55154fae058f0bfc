"""Undo label switching, so that segments or tastes are in decreasing size in every draw."""

import numpy as np
import xarray as xr
from scipy.optimize import linear_sum_assignment

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import compute_standardization_matrix
from choicezoo.estimation.multi_taste.subset_em import count_choices_by_taste
from choicezoo.parameters.spec import ParameterSpecs
from choicezoo.sampling.trace_storage import THINNED_GROUP_NAME
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_MATCHING_ITERATIONS = 20


def match_components(
    points: FloatArray, centers: FloatArray, variance: FloatArray | float = 1.0
) -> IntArray:
    """Return the permutations (..., component) that best match `points` to `centers`.

    `points` has the shape (..., component, term), and `centers` (component, term). The cost is the
    squared distance divided by `variance`.
    """
    precision = np.broadcast_to(1 / variance, centers.shape)
    costs = precision @ (points**2).mT - 2 * (centers * precision) @ points.mT
    orders = [linear_sum_assignment(cost)[1] for cost in costs.reshape(-1, *costs.shape[-2:])]
    return np.reshape(orders, points.shape[:-1])


def find_consistent_order(points: FloatArray) -> IntArray:
    """Return the permutations (draw, component) that align `points` (draw, component, term)."""
    order = match_components(points, points[-1])
    for _ in range(_MAX_MATCHING_ITERATIONS):
        matched = np.take_along_axis(points, order[..., None], axis=1)
        previous_order = order
        order = match_components(points, matched.mean(axis=0), matched.var(axis=0) + 1e-12)
        if np.array_equal(order, previous_order):
            break
    return order


def relabel_components(
    idata: xr.DataTree,
    component_dim: str,
    design: DesignMatrix,
    specs: ParameterSpecs,
    mode_labels: IntArray | None = None,
) -> None:
    """Reorder every variable along `component_dim` in place, separately within each mode.

    `mode_labels` (chain, draw) has each draw's mode. By default there is one mode. The components
    are ordered by their share if `specs` has one, and otherwise by the choices that they explain.
    """
    posterior = idata["posterior"].to_dataset()
    coef = posterior["coef"].to_numpy()  # (chain, draw, component, term)
    if mode_labels is None:
        mode_labels = np.zeros(coef.shape[:2], np.int64)

    share_name = next((name for name, spec in specs.items() if spec.is_component_share), None)
    order = np.empty(coef.shape[:3], np.int64)
    for mode in np.unique(mode_labels):
        in_mode = mode_labels == mode
        mode_order = find_consistent_order(coef[in_mode] @ compute_standardization_matrix(design).T)
        if share_name is not None:
            share = posterior[share_name].to_numpy()[in_mode]
            component_sizes = np.take_along_axis(share, mode_order, axis=1).mean(axis=0)
        else:
            matched = np.take_along_axis(coef[in_mode], mode_order[..., None], axis=1)
            component_sizes = count_choices_by_taste(design, matched.mean(axis=0))
        order[in_mode] = mode_order[:, np.argsort(-component_sizes)]
    _reorder_components(idata, component_dim, order)


def align_modes(
    idata: xr.DataTree, component_dim: str, design: DesignMatrix, mode_labels: IntArray
) -> None:
    """Reorder every mode's relabeled draws in place, to match the components of mode 0."""
    points = idata["posterior"]["coef"].to_numpy() @ compute_standardization_matrix(design).T
    centers = np.array(
        [np.median(points[mode_labels == mode], axis=0) for mode in np.unique(mode_labels)]
    )
    _reorder_components(idata, component_dim, match_components(centers, centers[0])[mode_labels])


def _reorder_components(idata: xr.DataTree, component_dim: str, order: IntArray) -> None:
    """Apply the permutations `order` (chain, draw, component) in place."""
    posterior = idata["posterior"].to_dataset()
    thinned = (
        idata[THINNED_GROUP_NAME].to_dataset() if THINNED_GROUP_NAME in idata else xr.Dataset()
    )
    for variable in [*posterior.data_vars.values(), *thinned.data_vars.values()]:
        if component_dim in variable.dims:
            values = np.moveaxis(variable.to_numpy(), variable.dims.index(component_dim), 2)
            for chain, chain_order in zip(values, order[:, variable["draw"]], strict=True):
                chain[:] = chain[np.arange(len(chain_order))[:, None], chain_order]
