"""Parse a utility formula, and verify that it can only do arithmetic on data columns."""

import ast
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term, Token

from choicezoo.design import column_selector
from choicezoo.design.expressions import (
    FIXED_STATE_KEYWORD,
    alias_columns,
    validate_constants,
    validate_operators,
)
from choicezoo.design.term_algebra import AmbiguousFormulaError
from choicezoo.utils.labels import format_values

_UNARY_NUMPY_FUNCTIONS = ("abs", "exp", "log", "log10", "log1p", "log2", "sqrt")
# Each function's permitted counts of positional arguments, and its keywords. One more positional
# argument would be NumPy's `out`, which overwrites a column.
_SIGNATURES: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {
    "C": ((1,), ("levels",)),
    "I": ((1,), ()),
    "center": ((1,), ()),
    "scale": ((1,), ("center", "scale", "ddof")),
    "poly": ((1, 2), ("degree", "raw")),
    **{f"np.{name}": ((1,), ()) for name in _UNARY_NUMPY_FUNCTIONS},
    "np.maximum": ((2,), ()),
    "np.minimum": ((2,), ()),
    "np.where": ((3,), ()),
}
ALLOWED_FUNCTIONS = tuple(_SIGNATURES)
# Transforms whose state is fitted to the training data.
STATEFUL_TRANSFORMS = ("center", "scale", "poly")
_MAX_POLYNOMIAL_DEGREE = 20
_VALID_DEGREES = {str(degree) for degree in range(1, _MAX_POLYNOMIAL_DEGREE + 1)}
_ALLOWED_NODE_TYPES = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.keyword, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)
_TOKEN_KINDS = {
    Factor.EvalMethod.LITERAL: Token.Kind.VALUE,
    Factor.EvalMethod.LOOKUP: Token.Kind.NAME,
    Factor.EvalMethod.PYTHON: Token.Kind.PYTHON,
}

type ColumnContext = Literal["alone", "factor", "compared", "number"]


@dataclass(frozen=True)
class ColumnReference:
    """One occurrence of a data column in a formula.

    Attributes
    ----------
    column
        The name of the column.
    context
        "alone" for `x`, "factor" for `C(x)`, "compared" for `x == label` or `x != y`, and "number"
        for an operand of arithmetic.
    label
        The constant with which the column is compared, or None.
    """

    column: str
    context: ColumnContext
    label: Any = None


def parse_utility(
    utility: str,
    columns: Sequence[Hashable] | None = None,
    *,
    strict: bool = True,
    is_quantity: Callable[[str], bool] | None = None,
) -> tuple[SimpleFormula, list[str]]:
    """Parse and validate `utility`. Return the formula and the names of the columns that it reads.

    Selectors are matched against `columns`, unless that is None. `strict=False` accepts what would
    raise `AmbiguousFormulaError`, with Formulaic's meaning. `is_quantity` returns whether a column
    is numeric and not a 0/1 indicator.
    """
    if not isinstance(utility, str):
        raise TypeError(f"The utility is a formula such as 'price + time', not {utility!r}.")

    parser = column_selector.SelectorFormulaParser(columns=columns, strict=strict)
    try:
        tokens = list(tokenize(utility))
        for token in tokens:
            # Raise before a malformed selector is parsed as Python.
            column_selector.get_selector_pattern(token)
        # Formulaic evaluates the left-hand side of a ~ during parsing, so reject that first.
        if any(
            token.token == "~" or (token.kind is Token.Kind.OPERATOR and "~" in token.token)
            for token in tokens
        ):
            raise _make_multipart_error(utility)
        formula = Formula(utility, _parser=parser)
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0]
        if "`|`" in cause:
            cause += " Only a model's utility= accepts a group term such as (1 | item)."
        raise ValueError(f"Cannot parse the utility {utility!r}: {cause}") from None
    if not isinstance(formula, SimpleFormula):
        raise _make_multipart_error(utility)

    column_names = list(
        dict.fromkeys(reference.column for reference in get_column_references(formula))
    )
    if strict:
        for expression in parser.raw_expressions:
            validate_operators(expression)
    for factors in parser.nesting_factors:
        if is_quantity and all(_is_quantity_factor(factor, is_quantity) for factor in factors):
            raise AmbiguousFormulaError(
                "In the utility, / is applied to the numeric terms "
                f"{format_values(map(str, factors))}, but it nests terms and does not divide. "
                "Write I(a / b) for the ratio, or a + a:b."
            )
    return formula, column_names


def _is_quantity_factor(factor: Factor, is_quantity: Callable[[str], bool]) -> bool:
    """Return whether `factor` reads only quantities, and contains no comparison or `C()`."""
    if factor.eval_method is Factor.EvalMethod.PYTHON:
        tree = ast.parse(alias_columns(factor.expr)[0], mode="eval")
        if any(isinstance(node, ast.Compare) for node in ast.walk(tree)):
            return False
    return all(
        reference.context != "factor" and is_quantity(reference.column)
        for reference in get_factor_references(factor)
    )


def _make_multipart_error(utility: str) -> ValueError:
    return ValueError(
        f"The utility {utility!r} has more than one part. Write the terms alone, with no ~. A "
        "person's variable enters as 'alt:income'. A group term needs parentheses, as in "
        "'(1 | item)'."
    )


def get_name_tokens(utility: str) -> list[str]:
    """Return the columns that are written as factors, including those in terms that `-` removes."""
    return [token.token for token in tokenize(utility) if token.kind is Token.Kind.NAME]


def format_formula(terms: Iterable[Term]) -> str:
    """Return the text of a formula that generates `terms` and an intercept."""
    return " + ".join(":".join(map(_format_factor, term.factors)) for term in terms) or "1"


def _format_factor(factor: Factor) -> str:
    """Return text that parses back to `factor`, in backticks or braces only if it needs them."""
    if factor.eval_method is Factor.EvalMethod.PYTHON:
        try:
            validate_operators(factor.expr)
        except AmbiguousFormulaError:
            return f"{column_selector.UNCHECKED_FUNCTION_NAME}({factor.expr})"

    is_lookup = factor.eval_method is Factor.EvalMethod.LOOKUP
    quoted_text = f"`{factor.expr}`" if is_lookup else f"{{{factor.expr}}}"
    for text in (factor.expr, quoted_text):
        with suppress(FormulaicError):
            tokens = [(token.token, token.kind) for token in tokenize(text)]
            expected_tokens = [(factor.expr, _TOKEN_KINDS[factor.eval_method])]
            if tokens == expected_tokens and factor.expr not in ".~":
                return text
    raise ValueError(f"A formula cannot express the name {factor.expr!r}. Rename that column.")


def get_column_references(terms: Iterable[Term]) -> list[ColumnReference]:
    """Return the column references in all factors of `terms`, in order and with repeats."""
    return [
        reference
        for term in terms
        for factor in term.factors
        for reference in get_factor_references(factor)
    ]


def get_factor_references(factor: Factor) -> list[ColumnReference]:
    """Return the column references in `factor`, and raise `ValueError` for forbidden syntax."""
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        return []
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return [ColumnReference(factor.expr, "alone")]

    expression = factor.expr
    if "\\" in expression or "'''" in expression or '"""' in expression:
        raise ValueError(f"A utility cannot contain backslashes or triple quotes: {expression!r}.")
    code, aliases = alias_columns(expression)  # validate the same code that will be evaluated
    try:
        tree = ast.parse(code, mode="eval")
    except SyntaxError as error:
        raise ValueError(f"Cannot parse {expression!r} in the utility: {error.msg}.") from None

    references = list(_iter_references(tree, "number"))
    validate_constants(tree)
    if not references:
        raise ValueError(f"{expression!r} in the utility reads no column. Remove it.")
    return [
        ColumnReference(
            aliases.get(reference.column, reference.column), reference.context, reference.label
        )
        for reference in references
    ]


def get_polynomial_degree(factor: Factor) -> int:
    """Return the number of columns of a numeric factor: its `poly` degree, or 1."""
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return 1
    calls = [
        node
        for node in ast.walk(ast.parse(alias_columns(factor.expr)[0]))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "poly"
    ]
    return max((int(degree) for call in calls for degree in _get_degrees(call)), default=1)


def find_stateful_calls(tree: ast.AST) -> list[ast.Call]:
    """Return the calls that fit a state to all rows: `center`, `scale` and orthogonal `poly`."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in STATEFUL_TRANSFORMS
        and "raw=True" not in map(ast.unparse, node.keywords)
    ]


def has_stateful_transform(factor: Factor) -> bool:
    """Return whether the value of `factor` in one row depends on the other rows."""
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return False
    return bool(find_stateful_calls(ast.parse(alias_columns(factor.expr)[0])))


def has_inferred_levels(factor: Factor) -> bool:
    """Return whether `factor` calls `C()` without `levels=` on an expression, not on a column."""
    return factor.eval_method is Factor.EvalMethod.PYTHON and any(
        isinstance(node, ast.Call)
        and ast.unparse(node.func) == "C"
        and not isinstance(node.args[0], ast.Name)
        and not node.keywords
        for node in ast.walk(ast.parse(alias_columns(factor.expr)[0]))
    )


def _get_degrees(call: ast.Call) -> list[str]:
    """Return the source text of the positional and keyword degree arguments of a `poly` call."""
    keyword_values = [keyword.value for keyword in call.keywords if keyword.arg == "degree"]
    return [ast.unparse(node) for node in (*call.args[1:], *keyword_values)]


def _validate_call(call: ast.Call, function_name: str) -> None:
    """Validate the arguments of a call to one of the allowed functions."""
    argument_counts, keyword_names = _SIGNATURES[function_name]
    is_stateful = function_name in STATEFUL_TRANSFORMS
    accepted_keywords = (*keyword_names, FIXED_STATE_KEYWORD) if is_stateful else keyword_names
    has_unknown_keyword = any(keyword.arg not in accepted_keywords for keyword in call.keywords)
    if len(call.args) not in argument_counts or has_unknown_keyword:
        count_text = " or ".join(map(str, argument_counts))
        noun = "argument" if argument_counts == (1,) else "arguments"
        keyword_text = "".join(f", {name}=" for name in keyword_names)
        raise ValueError(
            f"A utility cannot contain {ast.unparse(call)!r}: {function_name} takes "
            f"{count_text} {noun}{keyword_text} and nothing else."
        )

    if is_stateful and '"' in ast.unparse(call):  # Formulaic interpolates the call into code
        raise ValueError(
            f"A label inside {function_name}() cannot contain quotes. Make it a column."
        )
    if function_name == "poly" and not set(_get_degrees(call)) <= _VALID_DEGREES:
        raise ValueError(
            f"The degree in {ast.unparse(call)!r} must be from 1 to {_MAX_POLYNOMIAL_DEGREE}."
        )


def _iter_references(node: ast.AST, context: ColumnContext) -> Iterator[ColumnReference]:
    """Yield the column references under `node`, and reject any syntax outside the allowlist."""
    match node:
        case ast.Name(name):
            yield ColumnReference(name, context)
        case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant(label)]) | (
            ast.Compare(ast.Constant(label), [ast.Eq() | ast.NotEq()], [ast.Name(name)])
        ):
            yield ColumnReference(name, "compared", label)
        case ast.Compare(ast.Name(left_name), [ast.Eq() | ast.NotEq()], [ast.Name(right_name)]):
            yield ColumnReference(left_name, "compared")
            yield ColumnReference(right_name, "compared")
        case ast.BoolOp() | ast.Compare(ops=[_, _, *_] | [ast.In() | ast.NotIn()]):
            raise ValueError(
                f"A utility cannot contain {ast.unparse(node)!r}. Join single comparisons with & "
                "and |, each in parentheses, as in I((alt == 'bus') | (alt == 'train'))."
            )
        case ast.UnaryOp(ast.Invert() | ast.Not()) | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            raise ValueError(
                f"A utility cannot contain {ast.unparse(node)!r}. Compare with == or !=, "
                "as in I(member == 0)."
            )
        case ast.Call(function, arguments, keywords) if ast.unparse(function) in ALLOWED_FUNCTIONS:
            function_name = ast.unparse(function)
            _validate_call(node, function_name)
            for child in (*arguments, *keywords):
                yield from _iter_references(child, "factor" if function_name == "C" else "number")
        case ast.Call(ast.Name("columns")):
            raise column_selector.make_selector_error(ast.unparse(node))
        case _ if isinstance(node, _ALLOWED_NODE_TYPES):
            for child_node in ast.iter_child_nodes(node):
                yield from _iter_references(child_node, "number")
        case _:
            raise ValueError(
                f"A utility cannot contain {ast.unparse(node)!r}. It may contain columns, "
                f"arithmetic, comparisons and the functions {', '.join(ALLOWED_FUNCTIONS)}. Put a "
                "column name with dots or spaces in backticks, and compute anything else as a "
                "column beforehand."
            )
