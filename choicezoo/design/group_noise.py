"""Standard normal draws for the effects of new levels, keyed by the effects' labels.

A label has the same draws in any data. So two markets, or two blocks of one data set, share the
effect of a level that both contain: these are common random numbers.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import ndtri

from choicezoo.utils.typing import FloatArray

NEW_LEVEL_DRAW_COUNT = 256  # the size of the Latin hypercube that integrates over new levels
_PERMUTATION_COUNT = 4096  # a label selects one permutation of the strata, and a cyclic shift of it
_MANTISSA_BITS = 52


@cache
def _build_permuted_strata() -> FloatArray:
    """Return (permutation, draw): normal quantiles with a mean of 0 and a variance of 1."""
    quantiles = ndtri((np.arange(NEW_LEVEL_DRAW_COUNT) + 0.5) / NEW_LEVEL_DRAW_COUNT)
    strata = np.tile(quantiles / quantiles.std(), (_PERMUTATION_COUNT, 1))
    return np.random.default_rng(0).permuted(strata, axis=1)


class NewLevelNoise:
    """The draws of the effects with the given `labels`, in standard deviations."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._hashes = pd.util.hash_array(np.array(labels, object))

    def get_stratified_draw(self, draw_index: int) -> FloatArray:
        """Return one point. Each run of `NEW_LEVEL_DRAW_COUNT` indices is a Latin hypercube."""
        shifts, permutations = np.divmod(self._hashes, _PERMUTATION_COUNT)
        permutations = (permutations + draw_index // NEW_LEVEL_DRAW_COUNT) % _PERMUTATION_COUNT
        return _build_permuted_strata()[permutations, (shifts + draw_index) % NEW_LEVEL_DRAW_COUNT]

    def draw_random(self, seed: int) -> FloatArray:
        """Return independent standard normal draws, each a function of its label and `seed`."""
        bits = pd.util.hash_array(self._hashes ^ np.uint64(seed)) >> (64 - _MANTISSA_BITS)
        return np.asarray(ndtri((bits + 0.5) / 2**_MANTISSA_BITS))
