"""Give Numba and PyTensor a temporary cache directory if they have no writable one.

Both raise on import or decoration without one, also within PyMC, PreliZ and ArviZ. This module
imports neither, since it must run before them.
"""

import atexit
import os
import shutil
import sys
from configparser import RawConfigParser
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp


def ensure_writable_caches() -> None:
    """Redirect each unwritable cache to a temporary directory, which child processes inherit."""
    if not _has_numba_cache():
        os.environ["NUMBA_CACHE_DIR"] = _create_temporary_directory()
        if "numba" in sys.modules:  # it read the environment on import
            sys.modules["numba"].config.reload_config()
    if "pytensor" not in sys.modules and not _is_writable(_get_pytensor_cache()):
        flags = os.environ.get("PYTENSOR_FLAGS", "")
        os.environ["PYTENSOR_FLAGS"] = f"{flags},base_compiledir='{_create_temporary_directory()}'"


def _has_numba_cache() -> bool:
    """Return whether Numba has a writable cache directory.

    It tries `NUMBA_CACHE_DIR`, then each package's `__pycache__`, then the user's cache directory.
    """
    if sys.platform == "win32":
        user_cache = os.environ.get("LOCALAPPDATA", "~")
    elif sys.platform == "darwin":
        user_cache = "~/Library/Caches"
    else:
        user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")

    configured_cache = os.environ.get("NUMBA_CACHE_DIR")
    if configured_cache and _is_writable(configured_cache):
        return True
    if _is_writable(Path(user_cache, "numba")):
        return True

    # choicezoo may be installed apart from its dependencies. Numba's directory represents those.
    origins = [__file__, getattr(find_spec("numba"), "origin", __file__)]
    return all(_is_writable(Path(origin).with_name("__pycache__")) for origin in origins)


def _get_pytensor_cache() -> str:
    """Return PyTensor's `base_compiledir`, from `PYTENSOR_FLAGS`, `.pytensorrc` or the default."""
    for flag in reversed(os.environ.get("PYTENSOR_FLAGS", "").split(",")):
        name, _, value = flag.partition("=")
        if name.strip() == "base_compiledir":
            return value.strip("'\" ")

    default_directory = "~/.pytensor"
    if sys.platform == "win32" and "LOCALAPPDATA" in os.environ:
        default_directory = str(Path(os.environ["LOCALAPPDATA"], "PyTensor"))
    parser = RawConfigParser()
    config_paths = os.environ.get("PYTENSORRC", "~/.pytensorrc").split(os.pathsep)
    parser.read(map(os.path.expanduser, config_paths))
    return parser.get("global", "base_compiledir", fallback=default_directory)


def _is_writable(directory: str | Path) -> bool:
    """Return whether files can be created in `directory`, after creating it if necessary."""
    path = Path(os.path.expanduser(directory)).absolute()
    existing_paths = (parent for parent in (path, *path.parents) if os.path.exists(parent))
    nearest_path = next(existing_paths, path)
    return os.path.isdir(nearest_path) and os.access(nearest_path, os.W_OK | os.X_OK)


@cache
def _create_temporary_directory() -> str:
    """Create one directory for this process, which is deleted at exit."""
    directory = mkdtemp(prefix="choicezoo-cache-")
    creator_pid = os.getpid()

    @atexit.register
    def remove_directory() -> None:
        if os.getpid() == creator_pid:  # a forked child must not delete it
            shutil.rmtree(directory, ignore_errors=True)

    return directory
