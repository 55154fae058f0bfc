"""Split a utility formula into its fixed part and its group terms, such as `(1 | item)`."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Token

from choicezoo.design.formula import parse_utility

_BARS = ("|", "||")  # effects are independent, so both have the meaning of lme4's ||


class GroupTerm(NamedTuple):
    """One `(expression | columns)` of a utility.

    Attributes
    ----------
    expression
        The formula of the terms whose coefficients vary by level.
    columns
        The columns whose distinct combinations are the levels.
    """

    expression: str
    columns: tuple[str, ...]

    @property
    def factor_name(self) -> str:
        """The grouping factor, such as "store" or "store:week"."""
        return ":".join(self.columns)

    def __str__(self) -> str:
        return f"({self.expression} | {self.factor_name})"


def split_group_terms(utility: str) -> tuple[str, tuple[GroupTerm, ...]]:
    """Validate `utility`, and return the formula without its group terms, and those terms."""
    if not isinstance(utility, str):
        raise TypeError(f"The utility is a formula such as 'price + time', not {utility!r}.")
    return _split_text(utility)


@lru_cache
def _split_text(utility: str) -> tuple[str, tuple[GroupTerm, ...]]:
    fixed_parts = []
    group_terms: list[GroupTerm] = []
    fixed_start = 0
    for start, bar, end in iter_group_spans(utility):
        before = utility[fixed_start:start].rstrip()
        after = utility[end + 1 :].lstrip()
        if not (before.endswith("+") or not utility[:start].strip()) or after[:1] not in "+-":
            raise ValueError(
                f"The group term {utility[start : end + 1]} must be added to the other terms with "
                "+. For an interaction, write it inside, as in (price:sale | store)."
            )
        fixed_parts.append(before.removesuffix("+"))
        fixed_start = end + 1
        group_terms += _parse_group_term(utility[start + 1 : bar], utility[bar:end].lstrip("|"))

    if group_terms:
        utility = "".join([*fixed_parts, utility[fixed_start:]]).strip()
        utility = utility.removeprefix("+").strip() or "1"
    parse_utility(utility)
    return utility, tuple(dict.fromkeys(group_terms))


def iter_group_spans(utility: str) -> Iterator[tuple[int, int, int]]:
    """Yield the offsets of the (, the | and the ) of each group term."""
    try:
        tokens = list(tokenize(utility))
    except FormulaicError:
        return  # `parse_utility` explains the error

    depth = 0
    start = bar = -1
    for token in tokens:
        offset = token.source_start or 0
        if token.kind is Token.Kind.CONTEXT and token.token == "(":
            if not depth:
                start = offset
                bar = -1
            depth += 1
        elif token.kind is Token.Kind.CONTEXT and token.token == ")":
            depth -= 1
            if not depth and bar >= 0:
                yield start, bar, offset
        elif depth == 1 and token.kind is Token.Kind.OPERATOR and token.token in _BARS:
            bar = offset


def _parse_group_term(expression: str, grouping: str) -> list[GroupTerm]:
    """Return a term for each factor of `grouping`, which expands a/b to a and a:b."""
    expression = expression.strip()
    grouping = grouping.strip()
    terms = [term for term in parse_utility(grouping)[0] if term.degree] if grouping else []
    factors = [factor for term in terms for factor in term.factors]
    are_columns = all(factor.eval_method is Factor.EvalMethod.LOOKUP for factor in factors)
    if not (expression and factors and are_columns):
        raise ValueError(
            f"The group term ({expression} | {grouping}) needs terms before the | and a column "
            "after it, as in (1 | item), (price | store) or (1 | store:week)."
        )

    parse_utility(expression)
    return [GroupTerm(expression, tuple(factor.expr for factor in term.factors)) for term in terms]
