"""Stream a DataTree to NetCDF without exposing HDF5 to an I/O error, after which it segfaults."""

import io
import shutil
from collections.abc import Buffer
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xarray as xr


class _DeferredErrorFile(io.RawIOBase):
    """A binary file that stores its first `OSError` in `error` and continues in memory.

    HDF5 reads back what it wrote, so writes after the error cannot be discarded.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._stream: io.FileIO | io.BytesIO = file
        self.error: OSError | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        return self._stream.readinto(buffer) or 0

    def write(self, buffer: Buffer) -> int:
        content = memoryview(buffer).cast("B")
        written_count = 0
        while written_count < len(content):  # an unbuffered write may be partial
            try:
                written_count += self._stream.write(content[written_count:])
            except OSError as error:
                self._switch_to_memory(error)
        return written_count

    def truncate(self, size: int | None = None) -> int:
        try:
            return self._stream.truncate(size)
        except OSError as error:
            self._switch_to_memory(error)
            return self._stream.truncate(size)

    def _switch_to_memory(self, error: OSError) -> None:
        """Record `error`, and replace the file with an in-memory copy at the same offset."""
        self.error = error.with_traceback(None)  # its frames refer to HDF5's temporary buffers
        file = self._stream
        offset = file.tell()
        self._stream = io.BytesIO()
        file.seek(0)
        shutil.copyfileobj(file, self._stream)
        self._stream.seek(offset)

    def close(self) -> None:
        self._stream.close()
        super().close()


def write_netcdf(tree: xr.DataTree, path: Path, encoding: dict[str, Any]) -> None:
    """Write `tree` to `path`. Only a write that fails holds a copy of the file in memory."""
    # Python raises KeyboardInterrupt only in the main thread, so never in a callback from HDF5.
    with (
        path.open("w+b", buffering=0) as raw_file,
        _DeferredErrorFile(raw_file) as file,
        ThreadPoolExecutor(1) as executor,
    ):
        executor.submit(lambda: tree.to_netcdf(file, engine="h5netcdf", encoding=encoding)).result()
    if file.error is not None:
        raise file.error
