"""Which entries are parameters, which statistics and which constants."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeAlias

from robustcore._text import quote
from robustcore._updates import dtypes
from robustcore._updates.frameworks import to_list, to_numpy, to_tuple
from robustcore._updates.schema import Branch, Entry, Node

#: Whether to recognise the usual statistics, or globs that name more beside those.
Statistics: TypeAlias = bool | str | Iterable[str] | None

# Flattened Flax trees join their keys with slashes, and Keras' variables also end in ":0".
_USUAL_NAME = re.compile(
    r"(^|[./])(batch_stats([./]|$)"
    r"|((running_(mean|var)|moving_(mean|variance)|(min|max)_val)(:\d+)?$))"
)
_VARIANCE = re.compile(r"(^|[./_])var(iance)?(:\d+)?$")
# The keys that Flower and np.savez give to the arrays of a list.
_POSITION = re.compile(r"(?:arr_)?([0-9]{1,9})")


def check_statistics(statistics: Statistics) -> bool | tuple[str, ...]:
    """``statistics`` in a form that can be used again, or a ``TypeError``."""
    if statistics is None or isinstance(statistics, bool):
        return statistics is not False
    is_listing = isinstance(statistics, Iterable) and not isinstance(statistics, str)
    globs: tuple[Any, ...] = tuple(statistics) if is_listing else (statistics,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            f"statistics must be False or a list of globs such as ['*.usage'], got {quote(globs)}"
        )
    return globs or True


def assign_roles(schema: Node, entries: list[Entry], statistics: bool | tuple[str, ...]) -> None:
    """Go by names, shapes and dtypes. A float entry may yet prove a constant when it is read."""
    named = set(_named(schema, entries, statistics)) if statistics else set()
    has_floats = any(dtypes.is_float(entry.result_dtype) for entry in entries)
    for entry in entries:
        if not has_floats and entry.dtype != dtypes.OBJECT:
            entry.dtype, entry.usual_dtype = dtypes.FLOAT64, None
        if entry.dtype == dtypes.OBJECT:
            entry.role = "constant"
        elif entry in named:
            entry.role = "statistic"
        elif not dtypes.is_float(entry.result_dtype):
            entry.role = "statistic" if math.prod(entry.shape) == 1 else "constant"
        # Lists of numbers are a way to write an array, and so is a tuple that is a whole update.
        is_array = entry.framework is to_list or (entry.framework is to_tuple and not entry.path)
        if is_array and entry.role != "constant":
            entry.framework = to_numpy


def variances(schema: Node, entries: list[Entry]) -> set[Entry]:
    """The statistics that cannot be negative."""
    named = [entry for entry in entries if _VARIANCE.search(entry.name)]
    return {e for e in named + list(_nameless(schema))[1::2] if e.role == "statistic"}


def _named(schema: Node, entries: list[Entry], globs: bool | tuple[str, ...]) -> Iterator[Entry]:
    yield from (entry for entry in entries if _has_usual_name(entry.path))
    yield from _nameless(schema)
    for glob in globs if isinstance(globs, tuple) else ():
        matches = [entry for entry in entries if fnmatchcase(entry.name, glob)]
        if not matches:
            warnings.warn(f"statistics={quote(glob)} matches no entry's dotted path", stacklevel=1)
        yield from matches


@lru_cache(maxsize=1 << 14)
def _has_usual_name(path: tuple[Any, ...]) -> bool:
    return bool(_USUAL_NAME.search(".".join(key if isinstance(key, str) else "" for key in path)))


def _nameless(node: Node) -> Iterator[Entry]:
    """BatchNorm's mean and variance in a list, known by the counter that follows them."""
    if not isinstance(node, Branch):
        return
    listed = _in_order(node)
    for mean, variance, counter in zip(listed, listed[1:], listed[2:], strict=False):
        if (
            isinstance(mean, Entry)
            and isinstance(variance, Entry)
            and isinstance(counter, Entry)
            and (counter.shape, len(mean.shape), mean.shape) == ((), 1, variance.shape)
            and counter.result_dtype.kind in "iu"
            and dtypes.is_float(mean.result_dtype)
            and dtypes.is_float(variance.result_dtype)
        ):
            yield from (mean, variance)
    for child in node.children:
        if isinstance(child, Branch):
            yield from _nameless(child)


def _in_order(branch: Branch) -> list[Node]:
    """A list's children, even under keys that only number them; none if they have names."""
    if isinstance(branch.keys, range):
        return branch.children
    by_position = {}
    for key, child in zip(branch.keys, branch.children, strict=True):
        if not isinstance(key, str) or not (found := _POSITION.fullmatch(key)):
            return []
        by_position[int(found[1])] = child
    return [by_position[position] for position in sorted(by_position)]
