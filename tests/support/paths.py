"""Locations of the repository and of the files that the tests read."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
SAVED_DIRECTORY = REPOSITORY_ROOT / "tests" / "saved"
