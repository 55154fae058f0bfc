"""Store the chains of several modes, and draw their weighted mixture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import xarray as xr

from choicezoo.sampling.trace_storage import THINNED_GROUP_NAME
from choicezoo.utils.typing import FloatArray, IntArray

type ModeWeighting = Literal["mass", "stacking"]

MODES_GROUP_NAME = "modes"
_SAMPLED_PREFIX = "sampled_"  # of the groups that hold every chain as it was sampled
_MIN_CHAIN_FRACTION = 0.1  # of a chain's draws in a mode, for the chain to be listed under it


@dataclass(frozen=True, eq=False)
class PosteriorModes:
    """The assignment of draws to posterior modes, and the weights of the modes.

    Modes are numbered from 0 here, and from 1 in `idata`.

    Attributes
    ----------
    mode_labels : IntArray
        The mode of each sampled draw, of shape (chain, draw).
    weight : FloatArray
        The weight of each mode. The weights sum to 1.
    weighting : {"mass", "stacking"}
        Whether the weights are posterior masses or stacking weights.
    """

    mode_labels: IntArray
    weight: FloatArray
    weighting: ModeWeighting = "mass"

    @classmethod
    def from_idata(cls, idata: xr.DataTree) -> Self:
        group = idata[MODES_GROUP_NAME]
        mode_labels = group["label"].to_numpy() - 1
        weight = group["weight"].to_numpy()
        return cls(mode_labels, weight, group.attrs["weighting"])

    def to_dataset(self) -> xr.Dataset:
        variables = {
            "label": (("chain", "draw"), self.mode_labels + 1),
            "weight": ("mode", self.weight),
        }
        coords = {"mode": 1 + np.arange(len(self.weight))}
        return xr.Dataset(variables, coords, {"weighting": self.weighting})

    def get_chains(self, mode: int) -> tuple[int, ...]:
        """Return the chains that spent a tenth or more of their draws in `mode`."""
        fraction_in_mode = (self.mode_labels == mode).mean(axis=1)
        return tuple(np.flatnonzero(fraction_in_mode >= _MIN_CHAIN_FRACTION).tolist())


def concatenate_runs(runs: Sequence[xr.DataTree]) -> xr.DataTree:
    """Return the chains of all `runs`, which have equally many draws, as one tree."""
    if len(runs) == 1:
        return runs[0]
    groups = {}
    for name, node in runs[0].children.items():
        group = node.to_dataset()
        if "chain" in group.dims:
            group = xr.concat([run[name].to_dataset() for run in runs], "chain")
            group = group.assign_coords(chain=np.arange(group.sizes["chain"]))
        groups[name] = group
    return xr.DataTree.from_dict(groups)


def extract_mode(sampled: xr.DataTree, mode_labels: IntArray, mode: int) -> xr.DataTree:
    """Return the draws of one mode, in order, split into chains of the sampled length."""
    chain_length = mode_labels.shape[1]
    chain_count = max(round(np.count_nonzero(mode_labels == mode) / chain_length), 1)
    return _select_draws(sampled, mode_labels, np.full((chain_count, chain_length), mode))


def mix_modes(
    sampled: xr.DataTree, modes: PosteriorModes, chain_count: int, rng: np.random.Generator
) -> xr.DataTree:
    """Return `chain_count` chains in which each mode has draws in proportion to its weight.

    With several modes, the result also holds `sampled` and `modes`, for `get_sampled_chains`.
    """
    requested_modes = np.zeros((chain_count, modes.mode_labels.shape[1]), np.int64)
    for draw_indices in _split_by_thinning(sampled):
        draw_count = chain_count * len(draw_indices)
        quantiles = (np.arange(draw_count) + 0.5) / draw_count
        labels = np.searchsorted(np.cumsum(modes.weight), quantiles)
        requested_modes[:, draw_indices] = rng.permutation(labels).reshape(chain_count, -1)

    mixture = _select_draws(sampled, modes.mode_labels, requested_modes)
    if len(modes.weight) > 1:
        mixture["sample_stats"]["mode"] = xr.DataArray(requested_modes + 1, dims=("chain", "draw"))
        mixture[MODES_GROUP_NAME] = modes.to_dataset()
        for name, node in sampled.children.items():
            mixture[_SAMPLED_PREFIX + name] = node.to_dataset()
    return mixture


def get_sampled_chains(idata: xr.DataTree) -> xr.DataTree:
    """Return the tree from which `mix_modes` made `idata`."""
    return xr.DataTree.from_dict(
        {
            name.removeprefix(_SAMPLED_PREFIX): node.to_dataset()
            for name, node in idata.children.items()
            if name.startswith(_SAMPLED_PREFIX)
        }
    )


def _split_by_thinning(sampled: xr.DataTree) -> list[IntArray]:
    """Return the indices of the draws with individual-level coefficients, and of any others."""
    draw_indices = np.arange(sampled["posterior"].sizes["draw"])
    is_complete = np.isin(
        draw_indices,
        sampled[THINNED_GROUP_NAME]["draw"] if THINNED_GROUP_NAME in sampled else draw_indices,
    )
    return [draw_indices[mask] for mask in (is_complete, ~is_complete) if mask.any()]


def _select_draws(
    sampled: xr.DataTree, mode_labels: IntArray, requested_modes: IntArray
) -> xr.DataTree:
    """Return a tree with a draw from each mode in `requested_modes` (chain, draw)."""
    source_chain, source_draw = np.zeros((2, *requested_modes.shape), np.int64)
    for draw_indices in _split_by_thinning(sampled):
        for mode in np.unique(requested_modes[:, draw_indices]):
            chain, column = np.nonzero(mode_labels[:, draw_indices] == mode)
            target_chain, target_column = np.nonzero(requested_modes[:, draw_indices] == mode)
            selected = np.arange(len(target_chain)) * len(chain) // len(target_chain)
            source_chain[target_chain, draw_indices[target_column]] = chain[selected]
            source_draw[target_chain, draw_indices[target_column]] = draw_indices[column[selected]]

    groups = {}
    for name, node in sampled.children.items():
        group = node.to_dataset()
        if name.startswith("warmup_"):  # tuning draws belong to no mode
            continue
        if "draw" in group.dims:
            draw_indices = group["draw"].to_numpy()
            indexers = {
                "chain": xr.Variable(("chain", "draw"), source_chain[:, draw_indices]),
                "draw": xr.Variable(
                    ("chain", "draw"), np.searchsorted(draw_indices, source_draw[:, draw_indices])
                ),
            }
            group = group.drop_vars(["chain", "draw"]).isel(indexers)
            group = group.assign_coords(chain=np.arange(len(requested_modes)), draw=draw_indices)
        groups[name] = group
    return xr.DataTree.from_dict(groups)
