"""Resolve a formula's column selectors, such as `columns('g_*')`.

A selector is replaced after tokenization, and each matching column becomes a lookup factor. So a
column's name is never parsed, whatever characters it contains. The parser also normalizes the
Python expression of each factor.
"""

import re
from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from unicodedata import normalize

from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize
from formulaic.parser.types import ASTNode, Factor, OrderedSet, Term, Token
from formulaic.utils.code import format_expr

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.design.expressions import alias_columns, restore_columns
from choicezoo.design.term_algebra import TermExpander, TermsToken
from choicezoo.utils.labels import format_values

# A wrapper function that exempts one factor from `validate_operators`. Term names omit it.
UNCHECKED_FUNCTION_NAME = "unchecked"
_SELECTOR_PATTERN = re.compile(r"""columns\(\s*(?:'([^'\\]*)'|"([^"\\]*)")\s*\)""")


def get_selector_pattern(token: Token) -> str | None:
    """Return the glob pattern of a selector `token`, or None for any other token."""
    if token.kind is not Token.Kind.PYTHON or not token.token.startswith("columns("):
        return None
    selector_match = _SELECTOR_PATTERN.fullmatch(token.token)
    if not selector_match:
        raise make_selector_error(token.token)
    return selector_match[1] or selector_match[2] or ""


def make_selector_error(expression: str) -> ValueError:
    """Create the error for a selector that is malformed or nested in a function call."""
    return ValueError(
        f"A utility cannot contain {expression!r}. columns takes one pattern in quotes and must be "
        "outside any function, as in columns('g_*'):age. In a shell, put the whole formula in "
        "double quotes."
    )


@dataclass
class SelectorFormulaParser(DefaultFormulaParser):
    """Formulaic's parser, extended with selectors.

    Attributes
    ----------
    columns
        The column names that selectors can match. If None, each selector is a placeholder term.
    strict
        Whether to reject operations that Formulaic would ignore.
    raw_expressions
        Filled by parsing: the Python expressions to validate, before normalization.
    nesting_factors
        Filled by parsing: the factors on both sides of each `/` operator.
    """

    columns: Sequence[Hashable] | None = None
    strict: bool = True
    raw_expressions: list[str] = field(default_factory=list)
    nesting_factors: list[list[Factor]] = field(default_factory=list)

    def get_tokens_from_formula(
        self, formula: str, *, context: MutableMapping[str, Any]
    ) -> Iterable[Token]:
        """Tokenize `formula`, normalize its Python expressions, and resolve its selectors."""
        tokens = list(super().get_tokens_from_formula(formula, context=context))
        raw_expressions = (
            raw_token.token
            for raw_token in tokenize(formula)
            if raw_token.kind is Token.Kind.PYTHON
        )
        for token in tokens:
            if token.kind is Token.Kind.PYTHON:
                expression = next(raw_expressions)
                unchecked_match = re.fullmatch(
                    rf"{UNCHECKED_FUNCTION_NAME}\((.*)\)", expression, re.DOTALL
                )
                if unchecked_match:
                    expression = unchecked_match[1]
                else:
                    self.raw_expressions.append(expression)
                token.token = _normalize_expression(expression)

        # Formulaic distinguishes factors by their text alone.
        reserved_names = {
            token.token for token in tokens if token.kind in (Token.Kind.PYTHON, Token.Kind.VALUE)
        }
        reserved_names |= {"alt", INTERCEPT}

        for index, token in enumerate(tokens):
            pattern = get_selector_pattern(token)
            if pattern is None:
                continue
            names = [token.token]
            if self.columns is not None:
                names = _match_columns(pattern, self.columns, reserved_names)
            terms = OrderedSet(Term([Factor(name, eval_method="lookup")]) for name in names)
            tokens[index] = TermsToken(token.token, terms)
        return tokens

    def get_ast_from_tokens(
        self, tokens: Iterable[Token], *, context: MutableMapping[str, Any]
    ) -> Token | ASTNode | None:
        """Build the syntax tree, and collapse it into one token with the expanded terms."""
        tree = super().get_ast_from_tokens(tokens, context=context)
        if tree is None:
            return None
        expander = TermExpander(self.strict, selectors_resolved=self.columns is not None)
        terms = expander.expand_tree(tree, context)
        self.nesting_factors = expander.nesting_factors
        return TermsToken("", terms)


def _normalize_expression(code: str) -> str:
    """Format `code` as Formulaic does, without corrupting a quoted name that is part of another."""
    return restore_columns(format_expr(alias_columns(code)[0]))


def _match_columns(
    pattern: str, columns: Sequence[Hashable], reserved_names: set[str]
) -> list[str]:
    """Return the `columns` that match the glob `pattern`, of which there must be at least one."""
    glob = normalize("NFC", pattern)
    matches = [name for name in columns if fnmatchcase(normalize("NFC", str(name)), glob)]
    if not matches:
        similar_names = [
            name for name in columns if fnmatchcase(str(name).lower(), f"*{glob.lower()}*")
        ]
        suggestions = (
            format_values(dict.fromkeys([*similar_names, *columns]), 20) or "no columns here"
        )
        raise ValueError(
            f"columns({pattern!r}) matches no column. It can match {suggestions}, and never the "
            "choice, the ids, the availability or the weight. Correct the pattern: * matches any "
            "text, and matching is case-sensitive."
        )

    invalid_names = [
        name for name in matches if not isinstance(name, str) or name in reserved_names
    ]
    if invalid_names:
        raise ValueError(
            f"columns({pattern!r}) matches {format_values(invalid_names)}, which a formula would "
            "parse as a number or as another term. Rename those columns, for example with "
            "add_prefix('x_')."
        )
    return list(map(str, matches))
