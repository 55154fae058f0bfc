"""Simulate binary choices from a multi-taste model, and store them with the true parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.posterior.label_switching import match_components
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Study:
    """Simulated binary choices from a multi-taste model, with the true parameters.

    ``multi_taste_study`` and ``recipes`` return one.

    Attributes
    ----------
    data : ChoiceData
        The binary choices and the item catalog. The column ``true_probability`` is the probability
        of a positive response under the true parameters, and must not be used in a model.
    utility : str
        The utility formula of the true model.
    truth : xarray.Dataset
        The true parameters: the population means ``coef`` and standard deviations ``coef_sd``
        (taste, term), the fraction ``share`` (taste) of persons who have each taste, the
        individual-level coefficients ``person_coef`` (person, taste, term), and the Boolean
        memberships ``held`` (person, taste).

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    >>> study.utility
    'x1 + x2 + x3 + x4 + x5 + x6'
    >>> study.truth["coef"].shape
    (3, 7)
    """

    data: ChoiceData
    utility: str
    truth: xr.Dataset

    def true_loglik(self, data: ChoiceData) -> float:
        """Compute the log-likelihood of the true individual-level parameters.

        Parameters
        ----------
        data : ChoiceData
            This study's ``data``, or a subset such as a test set from ``split``.

        Returns
        -------
        float
            The log-likelihood, summed over the binary choices.
        """
        probability = data.table["true_probability"]
        is_positive = data.table["picked"] == 1
        return float(np.log(probability.where(is_positive, 1 - probability)).sum())

    def aligned(self, params: xr.Dataset) -> xr.Dataset:
        """Reorder estimated tastes to match the true ones, which resolves label switching.

        Parameters
        ----------
        params : xarray.Dataset
            An estimate's ``params``, or a posterior, which is matched by its mean ``coef``.

        Returns
        -------
        xarray.Dataset
            ``params`` permuted along ``taste``, with the true taste labels.

        Raises
        ------
        ValueError
            If the number of tastes or terms differs from the truth.
        """
        coef = params["coef"].mean([dim for dim in ("chain", "draw") if dim in params.dims])
        if coef.shape != self.truth["coef"].shape:
            raise ValueError(
                f"To match the truth, coef needs the shape {self.truth['coef'].shape}."
            )
        order = match_components(coef.to_numpy(), self.truth["coef"].to_numpy())
        return params.isel(taste=order).assign_coords(taste=self.truth["taste"])

    def beside(self, params: xr.Dataset) -> pd.DataFrame:
        """Tabulate each true taste next to the estimated taste that matches it.

        Parameters
        ----------
        params : xarray.Dataset
            An estimate's ``params``, or a posterior, whose mean is used. Without a variable
            ``share``, every estimated share is 1.

        Returns
        -------
        pandas.DataFrame
            One row for each term, and a last row ``share``. The columns have two levels: the
            taste (``"taste 1"``, ...), and ``"true"`` or ``"found"`` (the estimate).
        """
        params = params.assign(share=params.get("share", 1.0))
        estimate = self.aligned(params[["coef", "share"]])
        estimate = estimate.mean([dim for dim in ("chain", "draw") if dim in estimate.dims])
        columns = {
            (f"taste {taste}", label): np.append(
                dataset["coef"].loc[taste], dataset.sel(taste=taste)["share"]
            )
            for taste in self.truth["taste"].to_numpy()
            for label, dataset in (("true", self.truth), ("found", estimate))
        }
        return pd.DataFrame(columns, [*self.truth["term"].to_numpy(), "share"])


def draw_memberships(
    probabilities: FloatArray, person_count: int, rng: np.random.Generator
) -> BoolArray:
    """Draw independent memberships (person, taste), conditional on at least one per person."""
    has_taste = np.zeros((person_count, len(probabilities)), bool)
    while len(pending_persons := np.flatnonzero(~has_taste.any(axis=1))):
        uniforms = rng.random((len(pending_persons), len(probabilities)))
        has_taste[pending_persons] = uniforms < probabilities
    return has_taste


def compute_max_utility(
    item_attributes: FloatArray,
    person_coef: FloatArray,
    has_taste: BoolArray,
    shown_items: Sequence[IntArray],
) -> FloatArray:
    """Return the maximum utility over each person's tastes, concatenated over their shown items.

    `person_coef` has shape (person, taste, term), and its first term is the intercept.
    """
    active_coefs = (coef[mask] for coef, mask in zip(person_coef, has_taste, strict=True))
    person_utilities = [
        (coef[:, 0] + item_attributes[item_indices] @ coef[:, 1:].T).max(axis=1)
        for coef, item_indices in zip(active_coefs, shown_items, strict=True)
    ]
    return np.concatenate(person_utilities)


def simulate_study(
    items: pd.DataFrame,
    utility: str,
    coef: FloatArray,
    coef_sd: float,
    person_coef: FloatArray,
    has_taste: BoolArray,
    shown_items: Sequence[IntArray],
    rng: np.random.Generator,
) -> Study:
    """Draw the binary responses. `items` has one column for each term other than the intercept."""
    probability = expit(compute_max_utility(items.to_numpy(), person_coef, has_taste, shown_items))
    person_labels = np.arange(len(person_coef)) + 1
    taste_labels = np.arange(len(coef)) + 1
    table = pd.DataFrame(
        {
            "person": np.repeat(person_labels, list(map(len, shown_items))),
            "item": np.concatenate(shown_items) + 1,
            "picked": (rng.random(len(probability)) < probability).astype(int),
            "true_probability": probability,
        }
    )
    truth = xr.Dataset(
        {
            "coef": (("taste", "term"), coef),
            "coef_sd": (("taste", "term"), np.full(coef.shape, coef_sd)),
            "share": ("taste", has_taste.mean(axis=0)),
            "person_coef": (("person", "taste", "term"), person_coef),
            "held": (("person", "taste"), has_taste),
        },
        {"person": person_labels, "taste": taste_labels, "term": [INTERCEPT, *items]},
    )

    catalog = items.assign(item=np.arange(len(items)) + 1)
    data = ChoiceData.from_picks(
        table, person="person", item="item", picked="picked", items=catalog
    )
    return Study(data, utility, truth)
