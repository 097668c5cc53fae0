"""``.npy`` and ``.npz``."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any

from numpy.lib.format import write_array
from numpy.typing import NDArray

from robustcore import _npy
from robustcore._core import FileChanged, StoredFile
from robustcore._files import archive
from robustcore._files.base import BadFileError, Contents, Upload
from robustcore._files.leaves import Packed, is_row_major, row_major_chunks, stored_array
from robustcore._text import quote
from robustcore._updates.stored import Unread

# NumPy's own headers end by here, up to a dozen axes.
_USUAL_START = 256


def read_npy(file: StoredFile, upload: Upload) -> Contents:
    return Contents(_stored(file, 0, file.size, upload))


def read_npz(file: StoredFile, upload: Upload) -> Contents:
    update = {}
    for name, member in archive.members_of(file, upload).items():
        key = name.removesuffix(".npy")
        if key in update:
            raise BadFileError(f"has two members named {quote(key)}")
        if archive.is_stored(member):
            update[key] = _stored(
                file, archive.stored_span(file, member), member.file_size, upload, key
            )
        else:
            update[key] = _deflated(file, member, upload, key)
    return Contents(update)


def _header(
    head: Callable[[int], bytes], size: int, upload: Upload, key: str | None
) -> _npy.Header:
    """``head`` gives so many of the array's first bytes."""
    try:
        first = head(min(size, _USUAL_START))
        start = _npy.header_end(first[: _npy.LEAD_BYTES])
        header = _npy.read_header(first if start <= len(first) else head(min(size, start)), size)
    except FileChanged:
        raise
    except ValueError as error:
        member = "" if key is None else f"member {quote(key)} "
        raise BadFileError(f"{member}{error}") from error
    upload.spend(start)
    return header


def _strides(header: _npy.Header) -> tuple[int, ...] | None:
    if not header.fortran_order:
        return None
    return tuple(accumulate(header.shape, mul, initial=header.dtype.itemsize))[:-1]


def _stored(
    file: StoredFile, offset: int, size: int, upload: Upload, key: str | None = None
) -> Unread:
    header = _header(partial(file.read, offset), size, upload, key)
    return stored_array(file, offset + header.start, header.shape, header.dtype, _strides(header))


def _deflated(file: StoredFile, member: zipfile.ZipInfo, upload: Upload, key: str) -> Packed:
    header = _header(partial(archive.head_of, file, member), member.file_size, upload, key)
    shape, dtype, strides = header.shape, header.dtype, _strides(header)

    def values() -> Iterator[bytes]:
        skipped = header.start
        for chunk in archive.chunks_of(file, member):
            yield chunk[skipped:]
            skipped = max(0, skipped - len(chunk))

    chunks: Callable[[], Iterator[bytes]] = values
    if strides is not None and not is_row_major(shape, dtype, strides):
        chunks = partial(row_major_chunks, lambda: b"".join(values()), shape, dtype, strides)
    return Packed(shape, dtype, chunks, member.compress_size)


def write_npy(path: Path, array: NDArray[Any], _: Mapping[str, str]) -> None:
    with path.open("wb") as file:
        write_array(file, array, allow_pickle=False)


def write_npz(path: Path, arrays: Mapping[str, NDArray[Any]], _: Mapping[str, str]) -> None:
    # np.savez takes names as keywords, so it would mistake an entry named "file" for its own.
    with zipfile.ZipFile(path, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                write_array(member, array, allow_pickle=False)
