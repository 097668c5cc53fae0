"""From what one client sent to a checked copy of it, or to the reason that it is unusable."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustcore._coordinator.layout import Absent, Group, Layout, Vector
from robustcore._outcomes import Rejection
from robustcore._updates import Batch, dtypes, values
from robustcore._updates.batch import CHANGED, MISSING, unusable_value
from robustcore._updates.frameworks import DeviceError
from robustcore._updates.nests import Walk
from robustcore._updates.schema import Branch, Entry, Node
from robustcore._updates.votes import same_object


@dataclass(slots=True)
class Upload:
    """One client's part in the open round."""

    #: In memory or in a file; ``None`` if it was rejected.
    vectors: list[Any] | None = None
    absent: Absent = frozenset()
    rejection: Rejection | None = None
    examples: float | None = None


class _UnusableError(Exception):
    """Carries a :class:`Rejection` out of the reading."""


def read_update(layout: Layout, update: Any, is_change: bool, key: str | None = None) -> Upload:
    """With ``is_change``, the update is a delta or a gradient, and not a model."""
    if update is None or isinstance(update, Rejection):
        return Upload(rejection=update or MISSING)
    try:
        if isinstance(update, str | os.PathLike):
            return _read_file(layout, os.fsdecode(update), is_change, key)
        return _pack(layout, _fit(layout, update), is_change)
    except _UnusableError as error:
        return Upload(rejection=error.args[0])


def _read_file(layout: Layout, path: str, is_change: bool, key: str | None) -> Upload:
    from robustcore._files.uploads import Uploads, quiet

    with Uploads(key, None, quiet) as files:
        update = files.read_clients({0: path})[0].update
        if isinstance(update, Rejection):
            raise _UnusableError(update)
        sent = _fit(layout, update)
        batch = Batch.of_entries([0], list(sent.values()), {})
        # Any entry may come as float64.
        files.unpack_batch(
            batch, usual_bytes=8 * sum(int(np.prod(e.shape)) for e in layout.entries)
        )
        if batch.rejected:
            raise _UnusableError(batch.rejected[0])
        upload = _pack(layout, sent, is_change)
        if files.has_changed(0):
            raise _UnusableError(CHANGED)
        return upload


def _fit(layout: Layout, update: Any) -> dict[int, Entry]:
    """The entries that the update has, by their numbers, each with one row. No value is read."""
    blanks: list[Entry] = []
    walk = Walk(clients=1, voters=1)
    try:
        walk.follow({0: update}, _blank(layout.schema, blanks), may_drop=True)
    except DeviceError as error:
        raise _UnusableError(Rejection("unreadable", f"cannot be read: {error}")) from None
    if not walk.rejected:
        walk.append_rows()
    if walk.rejected:
        raise _UnusableError(walk.rejected[0])
    return {number: entry for number, entry in enumerate(blanks) if entry.rows}


def _blank(node: Node, entries: list[Entry]) -> Node:
    """A copy of the schema for one walk to write to."""
    if isinstance(node, Branch):
        children = [_blank(child, entries) for child in node.children]
        return Branch(node.container, node.keys, children, metadata={})
    if node is None:
        return None
    entries.append(Entry(node.path, node.shape, node.dtype))
    return entries[-1]


def _pack(layout: Layout, sent: dict[int, Entry], is_change: bool) -> Upload:
    arrays = {}
    for number, own in sent.items():
        entry, array = layout.entries[number], own.rows[0]
        if entry.role == "constant":
            _check_constant(entry, array, is_change)
        elif entry.value is not None and _is_unchanged(entry, array, is_change):
            continue  # An observer that has still seen no data has nothing to add.
        arrays[number] = array
    packing = layout.packing(frozenset(range(len(layout.entries))).difference(arrays))
    if not layout.parameters_in(packing):
        raise _UnusableError(Rejection("structure", "has none of the model's parameters"))
    with np.errstate(over="ignore", invalid="ignore"):
        vectors = [
            _vector(group, size, [(layout.entries[n], arrays[n], at) for n, at in columns.items()])
            for group, size, columns in zip(
                layout.groups, packing.sizes, packing.columns, strict=True
            )
        ]
    return Upload(vectors, packing.absent)


def _vector(group: Group, size: int, parts: list[tuple[Entry, Any, slice]]) -> Vector:
    # Rounding float32 updates to a 16-bit model's dtype would lose the small steps in them.
    is_native = all(dtypes.canonical(array.dtype) == group.dtype for _, array, _ in parts)
    vector = np.empty(size, group.dtype if is_native else dtypes.working(group.dtype))
    for entry, array, columns in parts:
        if not is_native:
            if not dtypes.is_float(group.dtype):
                _check_values(entry, array)
            array = dtypes.widen_bfloat16(np.asarray(array))
        elif group.dtype == dtypes.BFLOAT16:
            array = np.asarray(array).view(dtypes.BFLOAT16)
        vector[columns].reshape(entry.shape)[...] = array
    if not values.all_fit(vector, group.dtype):
        for entry, array, columns in parts:
            _check_values(entry, array)
            # The copy is what counts, if the caller's array has changed since.
            _check_values(entry, vector[columns])
    return vector


def _check_values(entry: Entry, array: Any) -> None:
    if found := values.first_misfit(array, entry.dtype):
        raise _UnusableError(unusable_value(entry, *found))


def _check_constant(entry: Entry, sent: Any, is_change: bool) -> None:
    if not _is_unchanged(entry, sent, is_change):
        raise _UnusableError(Rejection("constant", "differs from the model's value", entry.path))


def _is_unchanged(entry: Entry, sent: Any, is_change: bool) -> bool:
    if entry.dtype == dtypes.OBJECT:
        return same_object(entry.value, sent)
    fits = dtypes.is_float(entry.dtype) or values.first_misfit(sent, entry.dtype) is None
    if fits and values.are_equal(entry.dtype, entry.value, sent):
        return True
    if not is_change:
        return False
    # A value less itself is zero, or NaN where it is infinite.
    change, own = (dtypes.widen_bfloat16(np.asarray(array)) for array in (sent, entry.value))
    return bool(((change == 0) | (np.isnan(change) & np.isinf(own))).all())
