"""Descriptions of the population-level variables of a model.

A model declares one `ParameterSpec` for each of its variables. Summaries, prior validation,
interval draws and the report read the specs, and hold no lists of variable names.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto

import numpy as np

from choicezoo.utils.typing import FloatArray

type ParameterDict = dict[str, FloatArray]  # population parameters by name, in the user's units
type ParameterSpecs = Mapping[str, ParameterSpec]  # by variable name

_OPEN_BOUND_MARGIN = 1e-12
_MIN_PROJECTED_VALUE = 1e-6  # of a probability, or of an eigenvalue of a correlation matrix


@dataclass(frozen=True)
class Support:
    """The set of valid values of a variable.

    Attributes
    ----------
    lower, upper
        Bounds of each element.
    project
        Function from a normal draw around an estimate, and that estimate, to a value that the
        likelihood accepts. None leaves the draw unchanged.
    excludes_lower
        Whether `lower` itself is invalid.
    is_correlation
        Whether the last two axes form a correlation matrix.
    """

    lower: float = -np.inf
    upper: float = np.inf
    project: Callable[[FloatArray, FloatArray], FloatArray] | None = None
    _: KW_ONLY
    excludes_lower: bool = False
    is_correlation: bool = False

    @property
    def closed_bounds(self) -> tuple[float, float]:
        """The smallest and the largest valid value of an element."""
        return self.lower + _OPEN_BOUND_MARGIN * self.excludes_lower, self.upper

    @property
    def is_probability(self) -> bool:
        """Whether the elements lie between 0 and 1."""
        return (self.lower, self.upper) == (0, 1)


def _reflect_at_zero(draw: FloatArray, estimate: FloatArray) -> FloatArray:
    return abs(draw)


def _clip_above_zero(draw: FloatArray, estimate: FloatArray) -> FloatArray:
    """Clip `draw` from below only, since its consumers normalize it or clip it at 1."""
    return draw.clip(_MIN_PROJECTED_VALUE)


def _project_correlation(draw: FloatArray, estimate: FloatArray) -> FloatArray:
    """Restore the positive definiteness and the unit diagonal of `draw`."""
    eigenvalues, eigenvectors = np.linalg.eigh(draw)
    factor = eigenvectors * np.sqrt(eigenvalues.clip(_MIN_PROJECTED_VALUE))[..., None, :]
    factor /= np.linalg.norm(factor, axis=-1, keepdims=True)
    return np.asarray(factor @ factor.mT)


REAL = Support()
NONNEGATIVE = Support(0, np.inf, _reflect_at_zero)
PROBABILITY = Support(0, 1, _clip_above_zero)
CORRELATION = Support(-1, 1, _project_correlation, is_correlation=True)


class PriorType(Enum):
    """What `priors=` accepts for a variable."""

    NONE = auto()  # nothing: the variable is derived, or always has its default prior
    DISTRIBUTION = auto()  # one scalar distribution
    BY_LABEL = auto()  # one scalar distribution, or a dict of them by label of the last dimension
    DIRICHLET = auto()  # a symmetric Dirichlet distribution
    HYPERPARAMETER = auto()  # one positive number, which parameterizes the default prior


@dataclass(frozen=True)
class ParameterSpec:
    """The description of one population-level variable.

    Attributes
    ----------
    name
        Name in `params`, `priors` and the posterior.
    dims
        Dimension names.
    support
        Valid values.
    prior_type
        What `priors[name]` accepts.
    description
        Entry in the report's glossary. If it is empty, the variable has none.
    hyperparameter_description
        Meaning of the number that a `PriorType.HYPERPARAMETER` prior is, for error messages.
    default_bounds
        Bounds within `support` that apply unless the user's prior has others.
    derived_from
        Name of a variable that determines the elements at the labels of its last dimension.
    has_structural_zeros
        Whether an element that is exactly 0 is fixed, and so is omitted from summaries.
    defaults_to_zero
        Whether a label that the user's `params` omit has the value 0. Otherwise it is required.
    is_coefficient
        Whether it is an unbounded regression coefficient, whose posterior is nearly normal.
    is_component_share
        Whether it is the fraction of the population in each component, which orders them.
    is_item_level
        Whether it has a value for each item. Summaries omit it, like individual-level variables.
    is_absent_from_posterior
        Whether the posterior lacks it, although an estimate or the user's `params` may have it.
    rank
        The number of factors, if it is a correlation matrix that is diagonal plus low rank. Its
        elements are then functions of far fewer parameters, and summaries omit them.
    """

    name: str
    dims: tuple[str, ...] = ()
    support: Support = REAL
    prior_type: PriorType = PriorType.NONE
    _: KW_ONLY
    description: str = ""
    hyperparameter_description: str = ""
    default_bounds: tuple[float, float] = (-np.inf, np.inf)
    derived_from: str | None = None
    has_structural_zeros: bool = False
    defaults_to_zero: bool = False
    is_coefficient: bool = False
    is_component_share: bool = False
    is_item_level: bool = False
    is_absent_from_posterior: bool = False
    rank: int | None = None
