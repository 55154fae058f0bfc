"""Write a report atomically. An existing file is replaced only if it is a report or empty."""

import os
import re
from itertools import count
from pathlib import Path

from choicezoo.utils.output_files import FileKind, validate_output_path, write_atomically

DEFAULT_REPORT_STEM = "choicezoo-report"
_MAX_HEADER_BYTES = 65_536
_HTML_PREFIX = rb'<!DOCTYPE html>\s+<html lang="en">\s+<head>\s+<meta charset="utf-8">\s+'
_REPORT_HEADER_PATTERNS = (
    rb'<meta name="generator" content="choicezoo ',
    # Version 0.2.0 wrote no generator element.
    rb'<meta http-equiv="Content-Security-Policy"[^\n]*\n.*?</style>\s+</head>\s+<body>\s+'
    rb'<header>\s+<h1>[^<]*</h1>\s+<p class="small">[^<]* by choicezoo [^<]*</p>',
)


def _is_report(path: Path) -> bool:
    """Return whether the file starts with the header of a report from any version."""
    with path.open("rb") as file:
        header = file.read(_MAX_HEADER_BYTES)
    return any(
        re.match(_HTML_PREFIX + pattern, header, re.DOTALL) for pattern in _REPORT_HEADER_PATTERNS
    )


_REPORT_FILE_KIND = FileKind("a choicezoo report", _is_report)


def validate_report_path(path: str | os.PathLike[str]) -> Path:
    """Return `path`, or raise before any slow computation if a report cannot be written there."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is an HTML file, so end {str(path)!r} with .html.")
    validate_output_path(path, _REPORT_FILE_KIND)
    return path


def write_report(path: Path, html: str) -> None:
    """Write `html` to `path` atomically."""
    with write_atomically(path, _REPORT_FILE_KIND) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


def write_default_report(html: str) -> Path:
    """Write `html` to the first unused default name in the working directory. Return its path."""
    suffix_numbers = count(2)
    path = Path(f"{DEFAULT_REPORT_STEM}.html")
    while True:
        try:
            path.touch(exist_ok=False)  # reserves the name against a concurrent run
            break
        except FileExistsError:
            path = Path(f"{DEFAULT_REPORT_STEM}-{next(suffix_numbers)}.html")

    try:
        write_report(path, html)
    except BaseException:
        path.unlink()
        raise
    return path
