"""The examples in the manual and the docstrings run, and the API pages cover every public name."""

import doctest
import inspect
import re
from importlib import metadata
from types import ModuleType

import pytest
from numpydoc.validate import validate as validate_docstring

import choicezoo as cz
from tests.support.paths import REPOSITORY_ROOT
from tests.support.public_api import is_result_class, list_public_api

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
PUBLIC_API = list_public_api()
DOCUMENTED_NAMES = [
    name for name, member in PUBLIC_API.items() if not isinstance(member, int | ModuleType)
]
NAMES_WITH_EXAMPLES = [
    name for name in DOCUMENTED_NAMES if ">>>" in (PUBLIC_API[name].__doc__ or "")
]
IGNORED_NUMPYDOC_CHECKS = {
    "GL01",  # the summary starts on the line of the opening quotes, as in PEP 257
    "GL02",  # and so a one-line docstring also closes there
    "ES01",  # an extended summary is optional
    "SA01",  # and so is See Also
    "EX01",  # only the main callables have examples
}


def find_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")
@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=lambda page: page.name)
def test_manual_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in find_examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert {"cz", "ChoiceData"} & set(namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_api_pages_list_every_export():
    assert {f"choicezoo.{name}" for name in cz.__all__} - set(PUBLIC_API) == set()


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_docstring_passes_numpydoc_validation(name):
    ignored_checks = set(IGNORED_NUMPYDOC_CHECKS)
    if not callable(PUBLIC_API[name]):
        ignored_checks.add("RT01")  # the summary of a property describes its value
    if is_result_class(PUBLIC_API[name]):
        ignored_checks.add("PR01")  # users never call its constructor

    errors = validate_docstring(name)["errors"]

    assert [error for error in errors if error[0] not in ignored_checks] == []


@pytest.mark.parametrize("name", NAMES_WITH_EXAMPLES)
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(
        inspect.getdoc(PUBLIC_API[name]), {}, name, None, None
    )
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)

    result = runner.run(examples)

    assert result.attempted > 0
    assert result.failed == 0


def test_version_matches_package_metadata():
    assert cz.__version__ == metadata.version("choicezoo")
