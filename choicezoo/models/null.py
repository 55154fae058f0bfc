"""The intercept-only baseline model of binary choices."""

from dataclasses import dataclass, field

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.estimation.partitioned_newton import PartitionedObjectiveSpec
from choicezoo.models.mnl import MNL


@dataclass(frozen=True, eq=False)
class Null(MNL):
    """Intercept-only model of binary choices, with one pick rate for all persons and items.

    The log odds of a positive response is ``coef[Intercept]``. The model takes no utility formula,
    and requires binary choices (picks), as ``ChoiceData.from_picks`` creates them.

    Parameters
    ----------
    base : hashable, optional
        Has no effect, since the model has no alternative-specific constants.
    priors : dict, optional
        Prior of ``coef``, as a PreliZ distribution under the key ``"coef"``.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    >>> cz.Null().estimate(study.data).summary().index.tolist()
    ['coef[Intercept]']
    """

    utility: str = field(default="1", init=False, repr=False)
    wtp_space: None = field(default=None, init=False, repr=False)

    def _get_partitioned_objective(self, starts: int | None) -> PartitionedObjectiveSpec | None:
        return None

    def _encode_data(self, data: ChoiceData) -> tuple[FormulaEncoder, DesignMatrix]:
        if not data.tasks.is_binary:
            raise ValueError(
                "Null needs picks (binary choices): it models one pick rate, and from a choice set "
                "one alternative is always chosen. For a baseline of market shares, fit MNL('alt')."
            )
        return super()._encode_data(data)
