"""Text and HTML representations of a model."""

import re
from dataclasses import MISSING, fields
from inspect import getdoc
from typing import Any

from choicezoo.display.summary import DisplaySummary

_ANSI_ESCAPE = re.compile(r"\x1b\[\d*m")  # the repr of a PreliZ distribution contains these


class ModelReprMixin:
    """Mixin that displays a dataclass as its constructor call, without default arguments."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `dataclass` generates a __repr__ unless the class itself defines one.
        if "__repr__" not in vars(cls):
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def _format_arguments(self) -> dict[str, str]:
        """Return the repr of each non-default constructor argument, keyword-only ones last."""
        arguments = {}
        for field in sorted(fields(self), key=lambda field: field.kw_only is True):  # type: ignore[arg-type]
            value_repr = _ANSI_ESCAPE.sub("", repr(getattr(self, field.name)))
            default_reprs = () if field.default is MISSING else (repr(field.default), "{}")
            if field.init and field.repr and value_repr not in default_reprs:
                arguments[field.name] = value_repr
        return arguments

    def __repr__(self) -> str:
        arguments = ", ".join(
            f"{name}={value_repr}" for name, value_repr in self._format_arguments().items()
        )
        return f"{type(self).__name__}({arguments})"

    def _format_description(self) -> str:
        """Return the first paragraph of the class docstring, with integer arguments substituted."""
        description = (getdoc(type(self)) or "").partition("\n\n")[0]
        for name, value_repr in self._format_arguments().items():
            if value_repr.isdigit():
                description = description.replace(f"`{name}`", value_repr)
        return description.replace("`", "")

    def _repr_html_(self) -> str:
        arguments = list(self._format_arguments().items())
        return DisplaySummary(
            type(self).__name__, arguments, notes=[self._format_description()]
        ).to_html()
