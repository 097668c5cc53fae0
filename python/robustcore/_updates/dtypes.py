"""The dtypes that an entry can have, and the choice of one among the clients'."""

import sys
from collections import Counter
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Dtype: TypeAlias = np.dtype[Any]

#: Stands for bfloat16, which NumPy lacks. View 16-bit data as this to pass it in.
BFLOAT16: Dtype = np.dtype([("bfloat16", np.uint16)], align=True)
FLOAT32: Dtype = np.dtype(np.float32)
FLOAT64: Dtype = np.dtype(np.float64)
#: Stands for whatever is not real numbers.
OBJECT: Dtype = np.dtype(object)


@lru_cache(maxsize=256)
def canonical(dtype: Dtype) -> Dtype | None:
    """The dtype that a result would have, or ``None`` if the values are not real numbers."""
    if dtype == BFLOAT16 or dtype.name == "bfloat16":
        return BFLOAT16
    if dtype.kind in "biuf" and issubclass(dtype.type, (np.number, np.bool_)):
        return np.dtype(f"{dtype.kind}{min(dtype.itemsize, 8)}")
    return None


def is_float(dtype: Dtype) -> bool:
    """Whether a canonical dtype is a float."""
    return dtype.kind in "fV"


@lru_cache(maxsize=256)
def is_readable(dtype: Dtype) -> bool:
    """Whether the core reads arrays of this dtype where they lie."""
    return canonical(dtype) is not None and dtype.itemsize <= 8


def narrow_long_double(array: Any) -> Any:
    """The one real dtype that cannot be read in place. What overflows is rejected later."""
    if array.dtype.itemsize <= 8:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float64)


def name(dtype: Dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def widen_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """``array`` in a dtype that NumPy can compute with."""
    if canonical(array.dtype) != BFLOAT16:
        return array
    return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def numpy_dtype(dtype: Dtype) -> Dtype:
    """The dtype that a caller knows. Whoever sent NumPy a bfloat16 has imported ml_dtypes."""
    if dtype.kind == "V" and "ml_dtypes" in sys.modules:
        dtype = np.dtype(sys.modules["ml_dtypes"].bfloat16)
    return dtype


def elect(dtypes: list[Dtype]) -> tuple[Dtype, Dtype | None]:
    """The dtype to work in and, if that had to be wider than the majority's, the majority's.

    Only three quarters can hold the rest to a dtype. A bare majority may be attackers together
    with one honest client, and would get the other honest ones rejected as out of range.
    """
    if dtypes.count(dtypes[0]) == len(dtypes) and (only := canonical(dtypes[0])) is not None:
        return only, None
    votes: Counter[Any] = Counter()
    for dtype, count in Counter(dtypes).items():
        votes[canonical(dtype)] += count
    # The role goes by the majority, so the dtype comes from its side: floats or integers.
    floats = Counter({dtype: count for dtype, count in votes.items() if is_float(dtype)})
    side = next((s for s in (floats, votes - floats) if 2 * s.total() > votes.total()), votes)
    common: list[Dtype] = []
    for dtype, count in side.most_common():
        if 2 * sum(side[other] for other in common) > side.total() and count < side[common[-1]]:
            break
        common.append(dtype)
    usual = common[0] if len(common) == 1 else _holding(common)
    if 4 * votes[usual] >= 3 * votes.total():
        return usual, None
    if is_float(usual):
        # float32 has the range of every integer.
        widest = _holding([usual, *(dtype if is_float(dtype) else FLOAT32 for dtype in votes)])
    else:
        # Where long doubles are wider than doubles, they hold every integer exactly.
        widest = _holding(list(votes))
        widest = np.dtype(np.longdouble) if is_float(widest) else widest
    return (usual, None) if widest == usual else (widest, usual)


def _holding(dtypes: list[Dtype]) -> Dtype:
    return np.result_type(*(FLOAT32 if dtype == BFLOAT16 else dtype for dtype in dtypes))


def fits(values: NDArray[Any], dtype: Dtype) -> NDArray[np.bool_]:
    """Which of these values ``dtype`` can take: if it is a float, as a finite number."""
    if is_float(dtype):
        return np.asarray(np.isfinite(widen_bfloat16(cast(values, dtype))))
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if values.dtype.kind == "f":
        # The highest int64 is not a float, but the next integer is.
        values = values.astype(np.promote_types(values.dtype, FLOAT64))
        in_range = (values >= float(lowest)) & (values < float(highest + 1))
        return np.asarray(in_range & (values == np.floor(values)))
    values = values.astype(np.uint8) if values.dtype.kind == "b" else values
    own = np.iinfo(values.dtype)
    bounds = np.array([max(lowest, own.min), min(highest, own.max)], values.dtype)
    return np.asarray((values >= bounds[0]) & (values <= bounds[1]))


def cast_to_numpy(array: NDArray[Any], dtype: Dtype) -> NDArray[Any]:
    return cast(array, dtype).view(numpy_dtype(dtype))


def cast(array: NDArray[Any], dtype: Dtype) -> NDArray[Any]:
    """A copy of an array in a canonical dtype; what a float cannot take becomes infinite."""
    array = widen_bfloat16(array)
    with np.errstate(over="ignore"):
        if dtype != BFLOAT16:
            return array.astype(dtype)
        bits = array.astype(np.float32).reshape(-1).view(np.uint32)
    # Round to the nearest, ties to even, but keep a NaN from carrying into the sign.
    rounded = np.where(
        np.isnan(array).reshape(-1), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    )
    return rounded.astype(np.uint16).reshape(array.shape).view(BFLOAT16)


def working(dtype: Dtype) -> Dtype:
    """What values of this dtype are added up in."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize == 2 else dtype
