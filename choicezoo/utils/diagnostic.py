"""The outcome of one check on data, an estimate or a posterior."""

from dataclasses import dataclass, replace
from typing import Any, Self

type Diagnostics = tuple[Diagnostic, ...]


@dataclass(frozen=True)
class Diagnostic:
    """The outcome of one check. Code identifies it by `name`, and never by its text.

    Attributes
    ----------
    name
        The name of the check, which labels its row in `Fit.diagnose`.
    passed
        Whether the check passed.
    finding
        What was measured, in complete sentences.
    remedy
        What the user can do if the check failed, in complete sentences.
    """

    name: str
    passed: bool
    finding: str
    remedy: str = ""

    @classmethod
    def from_failure(cls, name: str, finding: str, remedy: str) -> Self:
        """Create the diagnostic of a check that failed."""
        return cls(name, False, finding, remedy)

    def format_finding(self, *values: Any) -> Self:
        """Return a copy with `values` in the ``{}`` fields of the finding."""
        return replace(self, finding=self.finding.format(*values))

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy}".rstrip()
