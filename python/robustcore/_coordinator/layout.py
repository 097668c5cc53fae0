"""A model as a few flat vectors, so that closing a round does no work for each of its tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from robustcore._text import quote
from robustcore._updates import Batch, Statistics, constants, dtypes, values
from robustcore._updates.dtypes import Dtype
from robustcore._updates.frameworks import to_numpy, to_torch
from robustcore._updates.roles import variances
from robustcore._updates.schema import Entry, Node, Role, entries_of, rebuild
from robustcore._updates.stored import Stored

Vector: TypeAlias = NDArray[Any]
#: The numbers of the entries that an update leaves out, counted in the model's order.
Absent: TypeAlias = frozenset[int]


class Group(NamedTuple):
    """What the entries in one vector have in common."""

    role: Role
    dtype: Dtype


@dataclass(frozen=True)
class Packing:
    """Where each entry lies, in the vectors of an update that leaves these entries out."""

    absent: Absent
    #: For each vector, its entries' columns by their numbers.
    columns: list[dict[int, slice]]
    sizes: list[int]

    def take(self, index: int, vector: Vector | Stored, fuller: Packing) -> Vector:
        """Its own entries, from a vector that has at least those."""
        whole = np.asarray(vector)
        if self.sizes[index] == whole.size:
            return whole
        parts = (whole[fuller.columns[index][number]] for number in self.columns[index])
        return np.concatenate([whole[:0], *parts])

    def put(self, index: int, part: Vector, vector: Vector, fuller: Packing) -> Vector:
        """``vector`` with its own entries replaced by ``part``. Neither is written to."""
        if part.size == vector.size:
            return part
        merged = vector.copy()
        for number, columns in self.columns[index].items():
            merged[fuller.columns[index][number]] = part[columns]
        return merged


class Layout:
    """The model's schema, roles and constants, which hold for the whole run."""

    def __init__(self, schema: Node, ties: list[list[int]]) -> None:
        self.schema = schema
        self.entries = list(entries_of(schema))
        #: Sets of entries that are one array under several names.
        self.ties = ties
        self.variances = variances(schema, self.entries)
        self.statistics = tuple(e.name for e in self.entries if e.role == "statistic")
        self.constants = tuple(e.name for e in self.entries if e.role == "constant")
        kinds = (Group(e.role, e.dtype) for e in self.entries if e.role != "constant")
        self.groups = list(dict.fromkeys(kinds))
        self.whole = self._latest = self._packed(frozenset())

    @classmethod
    def of(cls, model: Any, statistics: Statistics) -> tuple[Layout, list[Vector]]:
        """A caller's model as a layout, and a copy of its values."""
        try:
            batch = Batch([model], model, statistics=statistics)
        except ValueError as error:
            raise ValueError(f"model is unusable: {error}".replace("like is", "it is")) from None
        if batch.rejected:
            raise ValueError(f"model is unusable: {batch.rejected[0]}")
        arrays = [_settle(entry) for entry in batch.entries]
        layout = cls(batch.schema, _ties(batch.entries, arrays))
        if not layout.parameters_in(layout.whole):
            raise ValueError("model has no parameters: every entry is a statistic or a constant")
        vectors = [
            np.concatenate([dtypes.cast(arrays[number], group.dtype).ravel() for number in columns])
            for group, columns in zip(layout.groups, layout.whole.columns, strict=True)
        ]
        return layout, vectors

    def packing(self, absent: Absent) -> Packing:
        if not absent:
            return self.whole
        packing = self._latest
        if packing.absent != absent:
            packing = self._latest = self._packed(absent)
        return packing

    def _packed(self, absent: Absent) -> Packing:
        columns: list[dict[int, slice]] = [{} for _ in self.groups]
        sizes = [0] * len(self.groups)
        for number, entry in enumerate(self.entries):
            if entry.role != "constant" and number not in absent:
                index = self.groups.index(Group(entry.role, entry.dtype))
                columns[index][number] = slice(sizes[index], sizes[index] + math.prod(entry.shape))
                sizes[index] = columns[index][number].stop
        return Packing(absent, columns, sizes)

    def parameters_in(self, packing: Packing) -> int:
        each = zip(self.groups, packing.sizes, strict=True)
        return sum(size for group, size in each if group.role == "parameter")

    def layers(self, packing: Packing, rows: Sequence[Sequence[Any] | None]) -> list[Entry]:
        """Updates' vectors as the core reads them. ``None`` is a client without any."""
        return [
            Entry(
                (index,),
                (size,),
                dtypes.working(group.dtype),
                rows=[row and row[index] for row in rows],
                role=group.role,
            )
            for index, (group, size) in enumerate(zip(self.groups, packing.sizes, strict=True))
        ]

    def followers(self, absent: Absent) -> Iterator[tuple[int, int]]:
        """Each tied entry that takes another's value after a round, with that other."""
        for tie in self.ties:
            leader = next((number for number in tie if number not in absent), tie[0])
            # One NumPy array under two names may be no more than a shared initial value.
            is_certain = self.entries[leader].framework is to_torch
            yield from ((n, leader) for n in tie if n != leader and (is_certain or n in absent))

    def unpack(self, vectors: Sequence[Vector]) -> Any:
        """A whole model in its own form, and in new memory."""
        arrays = {
            number: vector[part].reshape(self.entries[number].shape).copy()
            for vector, columns in zip(vectors, self.whole.columns, strict=True)
            for number, part in columns.items()
        }

        def leaf(number: int, entry: Entry) -> Any:
            array = arrays[number] if number in arrays else constants.copy_of(entry)
            return array if entry.dtype == dtypes.OBJECT else entry.framework(array)

        return rebuild(self.schema, (leaf(*each) for each in enumerate(self.entries)))


def _settle(entry: Entry) -> Any:
    """Give an entry its role for good, and take the model's own value out of it."""
    (array,), entry.rows = entry.rows, []
    if entry.dtype != dtypes.OBJECT:
        array = np.asarray(array)
        entry.framework = to_numpy if entry.is_lazy else entry.framework
    is_infinite = False
    if dtypes.is_float(entry.dtype):
        if values.any_is(np.isnan, array):
            raise ValueError(f"model is unusable: entry {quote(entry.name)} holds NaN")
        is_infinite = values.any_is(np.isinf, array)
    if is_infinite and entry.role == "parameter":
        entry.role = "constant"
    # An infinite statistic is an observer that has seen no data. Clients may send it back so.
    if is_infinite or entry.role == "constant":
        entry.value = array
        entry.value = constants.copy_of(entry)
    return array


def _ties(entries: list[Entry], arrays: list[Any]) -> list[list[int]]:
    by_memory: dict[Any, list[int]] = {}
    for number, (entry, array) in enumerate(zip(entries, arrays, strict=True)):
        # Immutable arrays, such as JAX's, are shared without being tied.
        if entry.role != "constant" and array.size and array.flags.writeable:
            place = array.ctypes.data, array.shape, array.strides, entry.dtype, entry.role
            by_memory.setdefault(place, []).append(number)
    return [numbers for numbers in by_memory.values() if len(numbers) > 1]
