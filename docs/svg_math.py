"""Sphinx extension that typesets math during the build, so pages need no network or math font."""

from html import escape

import ziamath
from docutils import nodes


def typeset_math(latex, *, inline):
    """Return the HTML of a formula, as an SVG image that is aligned with the text's baseline."""
    formula = ziamath.Latex(latex.strip(), size=18, color="currentColor", inline=inline)
    style = f"display: inline-block; line-height: 0; vertical-align: {formula.getyofst() - 1:.1f}px"
    return f'<span role="img" aria-label="{escape(latex)}" style="{style}">{formula.svg()}</span>'


def write_inline_math(translator, node):
    translator.body.append(typeset_math(node.astext(), inline=True))
    raise nodes.SkipNode


def write_block_math(translator, node):
    translator.body.append(
        f'<p style="text-align: center">{typeset_math(node.astext(), inline=False)}</p>'
    )
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("svg", (write_inline_math, None), (write_block_math, None))
