"""Bayesian discrete-choice models, each cross-checked against a point estimate."""

import lazy_loader

from choicezoo.utils.caches import ensure_writable_caches as _ensure_writable_caches

__version__ = "0.5.0"

_ensure_writable_caches()

# The names are listed in __init__.pyi. PyMC takes seconds to import, and `--help`, the readers
# and LOO's worker processes do not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
