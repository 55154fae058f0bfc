"""Sphinx configuration. internals.md has the command that builds the site."""

import sys
from pathlib import Path

import choicezoo as cz
from choicezoo.models.base import Model

sys.path.append(str(Path(__file__).parent))  # for svg_math

project = "choicezoo"
release = cz.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc", "svg_math"]

myst_heading_anchors = 4
myst_enable_extensions = ["dollarmath"]
default_role = "literal"  # docstrings may mark code with single backticks

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
html_math_renderer = "svg"

autodoc_typehints = "none"  # the docstrings state the types, without the source's aliases
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
numpydoc_show_class_members = False
numpydoc_attributes_as_param_list = True
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 100

# Members of public classes that only the library's own packages use. The API pages omit them.
INTERNAL_MEMBERS = {
    # ChoiceData
    "from_event_source",
    "from_prepared_table",
    "from_source",
    "iter_blocks",
    "source_task_indices",
    # Model
    "build_from_problem",
    "component_dim",
    "compute_curves",
    "create_distribution_factory",
    "create_likelihood",
    "estimate_class",
    "get_posterior_diagnostics",
    "get_predictive_checks",
    "has_component_subsets",
    "parameter_specs",
    "refit_posterior",
    "restore_problem",
    "simulate_choices",
    "variable_dims",
    # Results
    "format_nest_label",
    "from_state",
    "from_tests",
}


def skip_internal_member(app, what, name, obj, skipped, options):
    return True if what != "module" and name in INTERNAL_MEMBERS else None


def expand_model_directives(text):
    """Replace EVERY_MODEL with a directive for each exported model class."""
    exports = {name: getattr(cz, name) for name in cz.__all__}
    directives = [
        f".. autoclass:: choicezoo.{name}"
        for name, export in exports.items()
        if isinstance(export, type) and issubclass(export, Model)
    ]
    return text.replace("EVERY_MODEL", "\n".join(directives))


def expand_source(app, name, source):
    source[0] = expand_model_directives(source[0])


def setup(app):
    app.connect("source-read", expand_source)
    app.connect("autodoc-skip-member", skip_internal_member)
