"""The objects that the API pages document."""

import inspect
import pkgutil
import re
import runpy
from functools import cached_property

from tests.support.paths import REPOSITORY_ROOT


def list_documented_objects(sphinx_config):
    """Return the modules, classes and functions of the API pages' directives, by dotted name."""
    pages = sorted((REPOSITORY_ROOT / "docs/api").glob("*.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    text = sphinx_config["expand_model_directives"](text)

    objects = {}
    for name in re.findall(r"^\.\. auto\w+:: (\S+)", text, re.M):
        objects[name] = documented = pkgutil.resolve_name(name)
        if inspect.ismodule(documented):
            objects |= {f"{name}.{key}": getattr(documented, key) for key in documented.__all__}
    return objects


def list_public_api():
    """Return the documented objects, and the methods and properties of the classes among them."""
    sphinx_config = runpy.run_path(REPOSITORY_ROOT / "docs/conf.py")
    objects = list_documented_objects(sphinx_config)

    members = {}
    for class_name, cls in objects.items():
        if not inspect.isclass(cls):
            continue
        for base in cls.__mro__:
            is_documented_elsewhere = base is not cls and any(
                base is other for other in objects.values()
            )
            if is_documented_elsewhere or not base.__module__.startswith("choicezoo"):
                break
            for name, member in vars(base).items():
                is_public = name[0] != "_" and name not in sphinx_config["INTERNAL_MEMBERS"]
                is_property = isinstance(member, property | cached_property)
                if is_public and (is_property or inspect.isroutine(member)):
                    members[f"{class_name}.{name}"] = getattr(cls, name)
    return objects | members


def is_result_class(documented):
    """Return whether it is a class that documents its attributes in place of a constructor."""
    docstring = inspect.getdoc(documented) or ""
    has_only_attributes = "Attributes\n---" in docstring and "Parameters\n---" not in docstring
    return inspect.isclass(documented) and has_only_attributes
