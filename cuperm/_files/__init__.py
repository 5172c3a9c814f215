"""Reads and writes permutation files. The suffix selects .npy, JSON or text.

docs/files.md lists the accepted forms.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from cuperm._files import json_list, npy, text
from cuperm._files.found import Found, UnreadableError
from cuperm._indices.validation import BadIndexError, OneBasedError, checked_indices, from_floats

MAX_TEXT_BYTES = 256 * 2**20
BATCH = 2**16  # The number of indices that are written at once

# No other program could open a text file that had one of these suffixes.
_OTHER_FORMATS = {
    *(".npz", ".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".pickle", ".mat", ".h5", ".hdf5"),
    *(".parquet", ".xls", ".xlsx", ".ods", ".zip", ".tar", ".gz", ".bz2", ".xz", ".zst"),
}


def load(path: Path, one_based: bool) -> NDArray[np.int64]:
    suffix = path.suffix.lower()
    with path.open("rb") as file, _reporting_errors(str(path)):
        if suffix == ".npy":
            return _checked(npy.read(file), one_based)
        source = text.decoded(_read_limited(file))
        reader = json_list if suffix == ".json" or json_list.is_object(source) else text
        return _checked(reader.read(source), one_based)


def parse(listed: str, one_based: bool, name: str) -> NDArray[np.int64]:
    """Parses a string as `load` parses a text file. Error messages call the string `name`."""
    with _reporting_errors(name):
        return _checked(text.read(listed), one_based)


def save(path: Path, indices: NDArray[np.int64]) -> None:
    suffix, n = path.suffix.lower(), len(indices)
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"cuperm does not write {suffix} files; use .npy, .json or .txt")
    digits = n + sum(max(0, n - 10**power) for power in range(1, 10))
    if suffix != ".npy" and digits + n + 2 > MAX_TEXT_BYTES:
        raise ValueError(f"{n:,} indices are too many to load again from text; use a .npy file")
    with _replacing(path) as file:
        if suffix == ".npy":
            np.save(file, indices)
            return
        is_list = suffix == ".json" or not n  # An empty file would not load.
        opening, separator, closing = ("[", ",", "]") if is_list else ("", "\n", "")
        file.write(opening.encode())
        for start in range(0, n, BATCH):
            cells = separator.join(map(str, indices[start : start + BATCH].tolist()))
            file.write(f"{separator * (start > 0)}{cells}".encode())
        file.write(f"{closing}\n".encode())


def printable(message: str) -> str:
    """Escapes unprintable characters.

    A file name may contain a line feed, or an escape code that a terminal would obey.
    """
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)


def _read_limited(file: BinaryIO) -> bytes:
    size = os.fstat(file.fileno()).st_size
    if size <= MAX_TEXT_BYTES:
        data = file.read(size or MAX_TEXT_BYTES + 1)  # A pipe reports a size of 0.
        if len(data) <= MAX_TEXT_BYTES:
            return data
    raise UnreadableError(
        f"it is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for text; use a .npy file"
    )


def _checked(found: Found, one_based: bool) -> NDArray[np.int64]:
    try:
        values = found.values
        if (dtype := values.dtype).kind == "f":
            values = from_floats(values, "indices", dtype, float(np.finfo(dtype).eps))
        return checked_indices(values, one_based=one_based)
    except OneBasedError:
        raise UnreadableError(
            f"it holds 1 to {len(found.values)}, so it is one-based; pass one_based=True, "
            f"or --one-based to the command{found.remark}"
        ) from None
    except BadIndexError as error:
        raise UnreadableError(f"{error}{found.remark}", found.line_of(error.position)) from None


@contextmanager
def _reporting_errors(name: str) -> Iterator[None]:
    """Turns an UnreadableError into a ValueError that gives the file's name and the line."""
    try:
        yield
    except UnreadableError as error:
        where = f"{name}, line {error.line}" if error.line else name
        raise ValueError(printable(f"{where}: {error}")) from None


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces `path` only after it has been written completely."""
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    partial = target.with_name(f".cuperm-{uuid.uuid4().hex}")
    try:
        if target.exists():
            target.open("ab").close()  # This raises for a read-only file.
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename:
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            partial.unlink()
