"""Expand a formula's syntax tree into terms, and reject operations that would be ignored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, product
from typing import Any, NamedTuple

from formulaic.parser.types import ASTNode, Factor, OrderedSet, Term, Token

_MAX_PRODUCT_COUNT = 250_000  # products of two terms, counted before duplicates are removed
_INTERCEPT_TERM = Term([Factor("1", eval_method="literal")])


class AmbiguousFormulaError(ValueError):
    """The formula can be evaluated, but its value differs from its apparent meaning."""


class TermsToken(Token):
    """A token whose terms are already known, such as the matches of a selector."""

    def __init__(self, text: str, terms: OrderedSet[Term]) -> None:
        super().__init__(text, kind="name")
        self.terms = terms

    def to_terms(self, *, context: Any = None) -> OrderedSet[Term]:
        return self.terms


class _Operand(NamedTuple):
    """The expanded `terms` of a subtree, and the text of the `selectors` that it contains."""

    terms: OrderedSet[Term]
    selectors: tuple[str, ...] = ()


@dataclass
class TermExpander:
    """An evaluator of Formulaic's term operators that validates each operation.

    Attributes
    ----------
    strict
        Whether to reject ambiguous operations. If False, only the size is validated.
    selectors_resolved
        False before there are data, when each selector is a placeholder term.
    product_count
        The number of products of two terms so far.
    nesting_factors
        The factors on both sides of each `/` operator so far.
    """

    strict: bool
    selectors_resolved: bool
    product_count: int = 0
    nesting_factors: list[list[Factor]] = field(default_factory=list)

    def expand_tree(self, tree: Token | ASTNode, context: Mapping[str, Any]) -> OrderedSet[Term]:
        """Evaluate `tree` from the leaves upward, and return its terms."""
        nodes = [tree]
        for node in nodes:  # breadth first, since a long sum exceeds the recursion limit
            if isinstance(node, ASTNode):
                nodes.extend(node.args)

        operands: dict[int, _Operand] = {}
        for node in reversed(nodes):
            if isinstance(node, ASTNode):
                arguments = [operands[id(argument)] for argument in node.args]
                selectors = tuple(text for operand in arguments for text in operand.selectors)
                terms = self._apply_operator(node, arguments, selectors, context)
            else:
                selectors = (node.token,) if isinstance(node, TermsToken) else ()
                terms = node.to_terms()
            operands[id(node)] = _Operand(terms, selectors)

        terms = operands[id(tree)].terms
        if self.strict:
            _validate_no_literal(terms)
        return terms

    def _apply_operator(
        self,
        node: ASTNode,
        operands: list[_Operand],
        selectors: tuple[str, ...],
        context: Mapping[str, Any],
    ) -> OrderedSet[Term]:
        """Validate the operation at `node`, and return the terms that it generates."""
        symbol = node.operator.symbol
        term_sets = [operand.terms for operand in operands]
        if node.operator.structural:
            raise ValueError(
                "The utility has more than one part. Write the terms alone, with no ~ or |. "
                "A person's variable enters as 'alt:income'."
            )
        if symbol in ("**", "^"):
            return self._expand_power(operands[0], operands[1].terms, symbol)

        if symbol in (":", "*", "/", "in"):
            self._count_products(len(term_sets[0]) * len(term_sets[1]), selectors)
            if self.strict:
                _validate_interaction(term_sets[0], term_sets[1], symbol)
        if symbol == "/":
            self.nesting_factors.append(
                [factor for term in chain(*term_sets) for factor in term.factors]
            )
        if symbol == "-" and self.strict and (self.selectors_resolved or not selectors):
            _validate_removal(operands)

        terms: OrderedSet[Term] = node.operator.to_terms(*term_sets, context=context)
        return terms

    def _expand_power(
        self, base: _Operand, exponent: OrderedSet[Term], symbol: str
    ) -> OrderedSet[Term]:
        """Expand `base ** exponent`. Deduplicating after each product avoids exponential cost."""
        exponent_text = _format_terms(exponent if self.strict else list(exponent)[:1])
        if not exponent_text.isdecimal() or int(exponent_text) < 1:
            raise AmbiguousFormulaError(
                f"In a formula {symbol} crosses terms, so its exponent must be a positive "
                "integer. For a power, write it inside I(), as in I(time ** 0.5)."
            )

        terms = base.terms
        for _ in range(int(exponent_text) - 1):
            self._count_products(len(terms) * len(base.terms), base.selectors)
            product_terms = OrderedSet(left * right for left, right in product(terms, base.terms))
            if list(product_terms) == list(terms):
                break
            terms = product_terms

        if self.strict:
            _validate_no_literal(base.terms)
            if int(exponent_text) > 1 and len(terms) == len(base.terms) and not base.selectors:
                base_text = _format_terms(base.terms)
                example = base_text if base_text.isidentifier() else "(...)"
                raise AmbiguousFormulaError(
                    f"In a formula {symbol} crosses terms, so it would leave {base_text!r} "
                    f"unchanged. For a power, write I({example} ** {exponent_text})."
                )
        return terms

    def _count_products(self, product_count: int, selectors: tuple[str, ...]) -> None:
        """Add `product_count` to the running total, and raise `ValueError` beyond the limit."""
        self.product_count += product_count
        if self.product_count > _MAX_PRODUCT_COUNT:
            cause = f", through {', '.join(dict.fromkeys(selectors))}" if selectors else ""
            raise ValueError(
                f"The utility crosses too many columns{cause}. Cross fewer terms, lower the "
                "exponent, or narrow the pattern."
            )


def _format_terms(terms: OrderedSet[Term] | list[Term]) -> str:
    return " + ".join(map(str, terms))


def _validate_no_literal(terms: OrderedSet[Term]) -> None:
    for term in terms:
        for factor in term.factors:
            if factor.eval_method is Factor.EvalMethod.LITERAL and factor.expr != "1":
                raise _make_literal_error(factor.expr)


def _make_literal_error(literal: str) -> AmbiguousFormulaError:
    return AmbiguousFormulaError(
        f"The utility uses the constant {literal} as a term. Outside I(), operators combine terms "
        "and do no arithmetic. Write I(0.01 * cost), I(time / 60) or I(time - 30)."
    )


def _validate_interaction(left: OrderedSet[Term], right: OrderedSet[Term], symbol: str) -> None:
    """Reject an interaction with a constant, with no terms, or of a factor with itself."""
    for terms in (left, right):
        _validate_no_literal(terms)
        if not terms:
            raise AmbiguousFormulaError(
                f"In the utility, one side of {symbol!r} has no term, so the interaction would be "
                "dropped. Remove it, or write the arithmetic inside I()."
            )
        if symbol in ("/", "in") and _INTERCEPT_TERM in terms:
            raise _make_literal_error("1")

    left_factors = {factor for term in left for factor in term.factors}
    for term in right:
        for factor in term.factors:
            if factor in left_factors and factor.eval_method is not Factor.EvalMethod.LITERAL:
                raise AmbiguousFormulaError(
                    f"The utility crosses {factor.expr!r} with itself, which would leave it "
                    "unchanged. For a square, write I(x ** 2). For all pairs of terms, write "
                    "(a + b + c) ** 2. Otherwise remove it from one side."
                )


def _validate_removal(operands: list[_Operand]) -> None:
    """Reject a `-` that would have no effect, because its terms are not in the left operand."""
    removed = operands[-1]
    _validate_no_literal(removed.terms)

    # The tokenizer represents the 0 of `(0 + x)` as a unary minus before the intercept.
    left_terms = operands[0].terms if len(operands) == 2 else OrderedSet([_INTERCEPT_TERM])
    missing_terms = [term for term in removed.terms if term not in left_terms]
    # A pattern may match more columns than there are to remove.
    if missing_terms and (not removed.selectors or len(missing_terms) == len(removed.terms)):
        raise AmbiguousFormulaError(
            f"The utility removes {_format_terms(missing_terms[:5])!r}, which is not among the "
            "terms before the minus sign. To include a term, write +: its coefficient takes either "
            "sign. For a difference, write I(a - b)."
        )
