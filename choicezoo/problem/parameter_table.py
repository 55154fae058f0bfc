"""Parse user-supplied population parameters, and flatten parameters for summary tables."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from choicezoo.parameters.group_effects import GROUP_EFFECT
from choicezoo.parameters.spec import ParameterDict, ParameterSpec, ParameterSpecs
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values, get_label_indices, make_unknown_name_error
from choicezoo.utils.typing import FloatArray

_UPPER_BOUND_TOLERANCE = 1e-12


def flatten_parameters(
    values: xr.Dataset, specs: ParameterSpecs, template: xr.Dataset | None = None
) -> xr.DataArray:
    """Stack the free parameters along a dimension `parameter`, with labels such as coef[1, price].

    Item-level variables and low-rank correlations are omitted. Structural zeros are read from
    `template`, which defaults to `values`. The dimensions `chain` and `draw` are kept if present.
    """
    sample_dims = [dim for dim in ("chain", "draw") if dim in values.dims]
    if template is None:
        template = values
    columns = [np.zeros([*(values.sizes[dim] for dim in sample_dims), 0])]
    labels = []
    for name, array in values.items():
        spec = specs[str(name)]
        if spec.is_item_level or spec.rank:
            continue

        parameter_dims = [dim for dim in array.dims if dim not in sample_dims]
        is_free = np.ones([array.sizes[dim] for dim in parameter_dims], bool)
        if spec.has_structural_zeros:
            reduced_dims = [dim for dim in template[name].dims if dim not in parameter_dims]
            is_nonzero = (template[name] != 0).any(reduced_dims)
            is_free = is_nonzero.to_numpy()
        if spec.support.is_correlation:
            is_free = np.triu(is_free, 1)
        elif spec.support.is_probability and is_free.shape == (1,):
            continue  # every person has the only component

        keys = list(product(*(array[dim].to_numpy() for dim in parameter_dims)))
        labels += [
            f"{name}[{', '.join(map(str, keys[index]))}]".removesuffix("[]")
            for index in np.flatnonzero(is_free)
        ]
        columns.append(array.transpose(*sample_dims, *parameter_dims).to_numpy()[..., is_free])
    return xr.DataArray(
        np.concatenate(columns, -1), {"parameter": labels}, (*sample_dims, "parameter")
    )


def parse_params(user_params: Mapping[Any, Any], problem: Problem) -> ParameterDict:
    """Convert arrays, labeled arrays or dicts by label to arrays in the model's order."""
    params = _RequiredParams()
    variable_dims = problem.get_variable_dims(user_params)
    for name, value in user_params.items():
        if name not in variable_dims:
            if isinstance(user_params, xr.Dataset):
                continue
            raise make_unknown_name_error("variable", name, variable_dims, "params")
        spec = problem.parameter_specs[name]
        if spec is GROUP_EFFECT:
            params[name], array = _parse_group_effects(value, problem)
        else:
            params[name] = array = _parse_array(value, spec, spec.dims, problem)

        lower, upper = spec.support.closed_bounds
        is_valid = np.isfinite(array) & (lower <= array) & (array <= upper + _UPPER_BOUND_TOLERANCE)
        if not is_valid.all():
            raise ValueError(f"params[{name!r}] must be finite, from {lower:g} to {upper:g}.")
    return params


def _parse_group_effects(value: Any, problem: Problem) -> tuple[FloatArray, FloatArray]:
    """Return the effects with NaN for each label that `value` omits, and the given effects alone.

    A labeled array may come from other data, so its labels that `problem` lacks are ignored.
    """
    (dim,) = GROUP_EFFECT.dims
    labels = problem.get_labels(dim)
    if isinstance(value, xr.DataArray) and value.dims == (dim,) and dim in value.coords:
        value = value.to_series()
        value = value[get_label_indices(value.index, labels) >= 0]

    is_given = np.ones(len(labels), bool)
    if isinstance(value, Mapping | pd.Series):
        is_given = get_label_indices(labels, value.keys()) >= 0
    spec = replace(GROUP_EFFECT, defaults_to_zero=True)
    effects = _parse_array(value, spec, spec.dims, problem)
    return np.where(is_given, effects, np.nan), effects[is_given]


class _RequiredParams(dict[str, FloatArray]):
    """A dict of parameters that raises a user-facing ValueError for a missing variable."""

    def __missing__(self, name: str) -> FloatArray:
        raise ValueError(f"params has no {name!r}, which this model needs. Add it.")


def _parse_array(
    value: Any, spec: ParameterSpec, dims: tuple[str, ...], problem: Problem
) -> FloatArray:
    """Convert the user's value of the variable `spec` to an array with the dimensions `dims`."""
    coords = {dim: problem.get_labels(dim) for dim in dims}
    shape = tuple(len(coords[dim]) for dim in dims)
    argument_name = f"params[{spec.name!r}]"

    def locate_labels(dim: str, user_labels: Any) -> Any:
        """Return the index in `user_labels` of each label of `dim`, or -1 if it defaults to 0."""
        unknown_indices = np.flatnonzero(get_label_indices(user_labels, coords[dim]) < 0)
        if len(unknown_indices):
            raise make_unknown_name_error(
                dim, list(user_labels)[unknown_indices[0]], coords[dim], argument_name
            )
        indices = get_label_indices(coords[dim], user_labels)
        if (indices < 0).any() and not spec.defaults_to_zero:
            missing_labels = format_values(
                coords[dim][index] for index in np.flatnonzero(indices < 0)
            )
            raise ValueError(
                f"{argument_name} has no value for the {dim} {missing_labels}. Add it."
            )
        return indices

    if isinstance(value, xr.DataArray):
        if set(value.dims) != set(dims):
            raise ValueError(f"{argument_name} needs the dims {dims}, not {value.dims}.")
        labeled_dims = [dim for dim in dims if dim in value.coords and dim != problem.component_dim]
        indexers = {dim: locate_labels(dim, value[dim].to_numpy()) for dim in labeled_dims}
        # Append a 0 along each labeled dimension, which the index -1 selects.
        padded = value.transpose(*dims).pad(dict.fromkeys(labeled_dims, (0, 1)), constant_values=0)
        value = padded.isel(indexers)
    elif dims[-2:] == ("term", "covariate") and isinstance(value, Mapping):
        keys = list(value)
        row_dims = (*dims[:-2], dims[-1])
        rows = [0.0 if index < 0 else value[keys[index]] for index in locate_labels("term", keys)]
        value = np.stack([_parse_array(row, spec, row_dims, problem) for row in rows], axis=-2)
    elif isinstance(value, Mapping | pd.Series | pd.DataFrame):
        keys = list(value.keys())
        columns = [
            0.0 if index < 0 else value[keys[index]] for index in locate_labels(dims[-1], keys)
        ]
        value = np.stack(np.broadcast_arrays(*columns), axis=-1)

    try:
        return np.array(np.broadcast_to(np.asarray(value, float), shape))
    except ValueError, TypeError:
        dim_labels = ", ".join(f"{dim}: {format_values(coords[dim], 20)}" for dim in dims)
        raise ValueError(
            f"{argument_name} needs numbers of the shape {shape} ({dim_labels})."
        ) from None
