"""``.safetensors``. Its library writes the format, but reads only through a memory map."""

import json
import math
import operator
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustcore._core import StoredFile
from robustcore._extras import needs_extra
from robustcore._files.base import (
    MAX_DESCRIPTION_BYTES,
    MAX_ENTRIES,
    BadFileError,
    Contents,
    Upload,
    check_limit,
)
from robustcore._npy import check_shape
from robustcore._text import quote
from robustcore._updates import BFLOAT16, dtypes
from robustcore._updates.stored import Stored

_LENGTH_BYTES = 8
_DTYPES: dict[str, dtypes.Dtype] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": BFLOAT16,
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}


def library() -> Any:
    with needs_extra("files"):
        import safetensors
    return safetensors


def read(file: StoredFile, upload: Upload) -> Contents:
    header_bytes = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    start = _LENGTH_BYTES + header_bytes
    if start > file.size:
        raise BadFileError("is cut off in its header, or is not a safetensors file")
    check_limit("bytes of header", header_bytes, MAX_DESCRIPTION_BYTES)
    upload.spend(header_bytes)
    tensors, metadata, end = _layout(file.read(_LENGTH_BYTES, header_bytes))
    if start + end != file.size:
        raise ValueError(f"its header claims {end} bytes of values, and {file.size - start} follow")
    update = {key: Stored(file, start + at, shape, dtype) for key, at, shape, dtype in tensors}
    return Contents(update, dict(metadata))


class _Tensor(NamedTuple):
    key: str
    offset: int
    shape: tuple[int, ...]
    dtype: dtypes.Dtype


# Clients with one model send the same header, or one for each shard.
@lru_cache(maxsize=8)
def _layout(header: bytes) -> tuple[list[_Tensor], dict[str, str], int]:
    """The tensors, which must follow each other with no gap, the metadata, and the values' size."""
    described = json.loads(header)
    metadata = described.pop("__metadata__", None) or {}
    if not all(isinstance(text, str) for text in metadata.values()):
        raise ValueError("its metadata is not text")
    check_limit("entries", len(described), MAX_ENTRIES)
    tensors, end = [], 0
    for key, fields in sorted(described.items(), key=lambda item: item[1]["data_offsets"]):
        shape, dtype = tuple(map(operator.index, fields["shape"])), _DTYPES.get(fields["dtype"])
        if dtype is None:
            raise BadFileError(
                f"has the unsupported dtype {quote(fields['dtype'])} in {quote(key)}"
            )
        check_shape(shape, dtype)
        tensors.append(_Tensor(key, end, shape, dtype))
        start, end = end, end + math.prod(shape) * dtype.itemsize
        if fields["data_offsets"] != [start, end]:
            raise ValueError(f"{quote(key)} does not lie where its header says")
    return tensors, metadata, end


def write(path: Path, arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> None:
    safetensors = library()
    # The library reads through these addresses, and `arrays` keeps them valid.
    specs = {
        key: safetensors.TensorSpec(
            dtype=dtypes.name(array.dtype),
            shape=array.shape,
            data_ptr=array.ctypes.data,
            data_len=array.nbytes,
        )
        for key, array in arrays.items()
    }
    safetensors.serialize_file(specs, path, metadata=dict(metadata) or None)
