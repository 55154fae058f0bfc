"""The result table of the IIA tests, with its overall conclusion."""

from collections.abc import Iterable, Mapping
from html import escape
from textwrap import fill
from typing import Any, Self

import pandas as pd
from scipy import stats

# The level of the binomial test for too many rejections. It is stricter than usual, because tests
# that share choices are not independent.
_EXCESS_REJECTION_ALPHA = 0.001
_LINE_WIDTH = 100


def format_paragraphs(texts: Iterable[str]) -> str:
    """Wrap each text, and join them with blank lines."""
    return "\n\n".join(fill(text, _LINE_WIDTH) for text in texts)


class IIATests(pd.DataFrame):
    """A DataFrame with one row per test of IIA, and attributes that summarize all the tests.

    Besides the columns of the particular test, it has ``p_value``, ``p_adjusted`` (by the
    Benjamini-Hochberg procedure) and ``reject`` (whether ``p_value`` is at most ``alpha``).
    Anything derived from it, such as a slice or a copy, is a plain DataFrame without these
    attributes.

    Attributes
    ----------
    alpha : float
        The significance level.
    rate : float
        The share of tests with a ``p_value`` of at most ``alpha``.
    rejected : bool
        Whether any ``p_adjusted`` is at most ``alpha``.
    verdict : str
        The conclusion, and the model to fit next.
    left_out : pandas.Series
        The number of pairs, choice sets or restrictions that were not tested, by reason.
    notes : tuple of str
        The caveats that apply to these data.
    """

    _metadata = ["alpha", "rate", "rejected", "verdict", "left_out", "notes"]  # noqa: RUF012

    @classmethod
    def from_tests(
        cls,
        table_data: Any,
        alpha: float,
        remedy: str,
        notes: Iterable[str],
        exclusions: Mapping[str, int],
    ) -> Self:
        """Build the table from rows or columns that include `p_value`, and set its attributes.

        `remedy` ends the verdict if IIA is rejected or in doubt.
        """
        table = cls(table_data)
        p_values = table["p_value"].to_numpy()
        table["p_adjusted"] = stats.false_discovery_control(p_values)
        table["reject"] = p_values <= alpha
        test_count = len(p_values)
        rejection_count = int(table["reject"].sum())
        adjusted_count = int((table["p_adjusted"] <= alpha).sum())

        table.alpha = alpha
        table.rate = rejection_count / test_count
        table.rejected = adjusted_count > 0
        table.notes = tuple(notes)
        table.left_out = pd.Series(
            {reason: number for reason, number in exclusions.items() if number}, dtype="int64"
        )

        finding = (
            f"{rejection_count:,} of {test_count:,} tests ({table.rate:.1%}) reject at "
            f"alpha = {alpha:g}"
        )
        if adjusted_count:
            if test_count > 1:
                finding += f", and {adjusted_count:,} after adjusting for multiple testing"
            table.verdict = f"IIA is rejected: {finding}. {remedy}"
        elif stats.binom.sf(rejection_count - 1, test_count, alpha) < _EXCESS_REJECTION_ALPHA:
            table.verdict = (
                f"IIA is in doubt: {finding}. None rejects after adjusting for multiple testing, "
                f"but so many suggest a weak and widespread violation. {remedy}"
            )
        else:
            if rejection_count > 0:
                finding += ", and none after adjusting for multiple testing"
            table.verdict = (
                f"IIA is not rejected: {finding}. Fit MNL first. This does not prove IIA, since "
                "small samples give little power."
            )
        return table

    @property
    def _constructor(self) -> type[pd.DataFrame]:
        return pd.DataFrame

    def _get_footer_texts(self) -> list[str]:
        """Return the paragraphs that are displayed below the table."""
        if not hasattr(self, "verdict"):
            return []
        texts = [self.verdict, *self.notes]
        reasons = "; ".join(f"{reason}: {number:,}" for reason, number in self.left_out.items())
        if reasons:
            texts.append(f"Left out: {reasons}.")
        return texts

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{format_paragraphs(self._get_footer_texts())}"

    def _repr_html_(self) -> str | None:
        table_html = super()._repr_html_()
        if not table_html:
            return table_html
        return table_html + "".join(f"<p>{escape(text)}</p>" for text in self._get_footer_texts())
