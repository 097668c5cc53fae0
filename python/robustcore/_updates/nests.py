"""Walks all clients' updates together, one level at a time, to find and enforce their schema.

At each place every client shows an outline that costs nothing to get: a length or a shape. Those
that differ from the schema's, or from the majority's, are rejected there. So a huge, deep or
self-referring update is never walked or copied further than the schema goes.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from robustcore._outcomes import Kind, Rejection
from robustcore._text import quote, subscripts
from robustcore._updates import dtypes
from robustcore._updates.frameworks import (
    DaskSetupError,
    DeviceError,
    Framework,
    to_lazy,
    to_numpy,
    view_alike,
)
from robustcore._updates.keys import first_difference
from robustcore._updates.outlines import SEQUENCE, Outline, from_lists, outline_of, view
from robustcore._updates.schema import MAX_DEPTH, Branch, Entry, Node, Path, entries_of, metadata_of
from robustcore._updates.votes import NoMajorityError, most_common, strict_majority

T = TypeVar("T")
#: What each client has at one place, by the client's position.
Nodes = dict[int, Any]


class Views(NamedTuple):
    """The clients' arrays at one place, and their frameworks unless all are NumPy."""

    arrays: Nodes
    frameworks: dict[int, Framework]


def _alike(nodes: Nodes) -> tuple[tuple[int, ...], Views] | None:
    """Arrays of one type and shape from every client: the usual case, which needs no vote."""
    arrays, framework = view_alike(nodes.values())
    shapes = {array.shape for array in arrays}
    if len(shapes) != 1:
        return None
    if framework is to_numpy:
        return shapes.pop(), Views(nodes, {})
    by_client = dict(zip(nodes, arrays, strict=True))
    return shapes.pop(), Views(by_client, dict.fromkeys(nodes, framework))


class Walk:
    """Collects each entry's arrays, and each rejection, by the client's position."""

    def __init__(self, clients: int, voters: int) -> None:
        self.clients = clients
        self.voters = voters
        self.rejected: dict[int, Rejection] = {}
        self._found: dict[Entry, Views] = {}
        self._off_cpu = 0

    def elect_schema(self, nodes: Nodes) -> Node:
        """The schema of a strict majority."""
        schema = self._elect(nodes)
        if not self._most_fit(nodes):
            raise NoMajorityError(f"half or more of the {self.clients} updates are unusable")
        if self._found and all(entry.dtype == dtypes.OBJECT for entry in self._found):
            raise NoMajorityError("the updates hold no real numbers")
        for entry, (arrays, frameworks) in self._found.items():
            if entry.dtype != dtypes.OBJECT:
                sent = [array.dtype for array in self._accepted(arrays).values()]
                entry.dtype, entry.usual_dtype = dtypes.elect(sent)
            if frameworks:
                entry.framework = most_common(self._accepted(frameworks).values())
        return schema

    def fit_schema(self, nodes: Nodes, like: Node) -> Node:
        """The schema of ``like``, less the entries that most clients leave out."""
        has_entries = any(entries_of(like))
        schema = self.follow(nodes, like, may_drop=True)
        if not self._most_fit(nodes) and _agree(nodes, self.voters):
            raise NoMajorityError("like is the odd one out: most updates agree with each other")
        if has_entries and not self._found and self._most_fit(nodes):
            raise NoMajorityError("most updates have none of like's entries")
        for entry, (_, frameworks) in self._found.items():
            # Lazy updates give a lazy result, whatever like is.
            if 2 * list(frameworks.values()).count(to_lazy) > len(frameworks):
                entry.framework = to_lazy
        return schema

    def _most_fit(self, nodes: Nodes) -> bool:
        return 2 * (len(nodes) - len(self.rejected)) > self.voters

    def follow(self, nodes: Nodes, schema: Node, path: Path = (), may_drop: bool = False) -> Node:
        """Hold the clients' nodes against a schema that is already known, and return that.

        With ``may_drop``, it first loses what most clients leave out or send as ``None``.
        """
        if isinstance(schema, Entry):
            if schema.dtype == dtypes.OBJECT:
                return self._note_objects(schema, nodes)
            if (alike := _alike(nodes)) and alike[0] == schema.shape:
                return self._note(schema, alike[1])
        if may_drop and 2 * sum(node is None for node in nodes.values()) > self.voters:
            return None
        outlines = self._look(nodes, path, number_lists=isinstance(schema, Entry))
        if isinstance(schema, Entry):
            leaves = self._keep(nodes, outlines, Outline("array", schema.shape), path)
            return self._note(schema, self._view(schema, leaves))
        if schema is None:
            self._keep(nodes, outlines, Outline("None"), path)
            return None
        places = dict(zip(schema.keys, schema.children, strict=True))
        if isinstance(schema.keys, range):
            nodes = self._keep(nodes, outlines, Outline("list", len(places)), path)
        else:
            orders = self._keys(nodes, outlines, len(places), path)
            if may_drop:
                schema.keys = self._not_left_out(schema.keys, orders)
            self._keep_keys(orders, schema.keys, places, path)
            others = {client: outlines[client] for client in outlines if client not in orders}
            nodes = self._keep(nodes, others, Outline("dict", len(schema.keys)), path)
            if may_drop and schema.metadata is None:
                schema.metadata = self._shared_metadata(nodes, path)
        each = zip(schema.keys, self._children(nodes, schema.keys, path), strict=True)
        schema.children = [self.follow(own, places[k], (*path, k), may_drop) for k, own in each]
        return schema

    def _not_left_out(self, keys: tuple[Any, ...], orders: Nodes) -> tuple[Any, ...]:
        lacking: Counter[Any] = Counter()
        for order, count in Counter(orders.values()).items():
            lacking.update(dict.fromkeys(set(keys).difference(order), count))
        return tuple(key for key in keys if 2 * lacking[key] <= self.voters) if lacking else keys

    def _elect(self, nodes: Nodes, path: Path = (), number_lists: bool = True) -> Node:
        """Find the schema of a strict majority, and hold the clients' nodes against it."""
        if 2 * len(nodes) > self.voters and (alike := _alike(nodes)):
            return self._note(Entry(path, alike[0]), alike[1], nodes)
        outlines = self._look(nodes, path, number_lists)
        if not path:
            # Only an entry can be a constant.
            objects = {c: outline for c, outline in outlines.items() if outline.kind == "object"}
            self._keep(nodes, objects, Outline("array", ()), path)
        outline = self._majority(self._accepted(outlines).values(), path)
        if outline.kind == "object":
            return self._note_objects(Entry(path, ()), nodes)
        if outline.kind == "array":
            lists = {c: node for c, node in nodes.items() if isinstance(node, SEQUENCE)}
            lists = {c: node for c, node in lists.items() if outlines.get(c) == outline}
            made = self._each(lists, lambda node: from_lists(node, outline.size), path)
            if lists and 2 * sum(array is None for array in made.values()) >= self.voters:
                # They only began like arrays: layers of unequal length, or a number and a dict.
                return self._elect(self._accepted(nodes), path, number_lists=False)
            entry, leaves = Entry(path, outline.size), self._keep(nodes, outlines, outline, path)
            return self._note(entry, self._view(entry, leaves, made), leaves)
        if (
            number_lists
            and outline.kind == "list"
            and len(set(self._accepted(outlines).values())) > 1
        ):
            return self._elect(self._accepted(nodes), path, number_lists=False)
        keys: tuple[Any, ...] | range = range(outline.size or 0)
        if outline.kind == "dict":
            keys = self._elect_keys(self._keys(nodes, outlines, outline.size, path), path)
        nodes = self._keep(nodes, outlines, outline, path)
        if outline.kind == "None":
            return None
        if len(path) >= MAX_DEPTH:
            raise ValueError(f"updates may nest {MAX_DEPTH} deep, and most of these nest deeper")
        container = most_common(map(type, nodes.values()))
        each = zip(keys, self._children(nodes, keys, path), strict=True)
        children = [self._elect(own, (*path, key)) for key, own in each]
        metadata = self._shared_metadata(nodes, path) if outline.kind == "dict" else None
        return Branch(container, keys, children, metadata)

    def _shared_metadata(self, nodes: Nodes, path: Path) -> Any:
        majority = strict_majority(self._each(nodes, metadata_of, path))
        return majority and majority.value

    def _children(self, nodes: Nodes, keys: Iterable[Any], path: Path) -> Iterator[Nodes]:
        """For each key in turn, what the clients that are still accepted have there."""
        # These run no code of a client's, and have been seen to have every key.
        are_plain = set(map(type, nodes.values())) <= {dict, OrderedDict, list, tuple}
        for key in keys:
            if are_plain:
                yield {client: node[key] for client, node in self._accepted(nodes).items()}
            else:
                yield self._each(nodes, itemgetter(key), (*path, key))

    def _reject(self, client: int, kind: Kind, reason: str, path: Path) -> None:
        self.rejected.setdefault(client, Rejection(kind, reason, path))

    def _accepted(self, nodes: dict[int, T]) -> dict[int, T]:
        rejected = self.rejected
        return {c: node for c, node in nodes.items() if c not in rejected} if rejected else nodes

    def _each(self, nodes: Nodes, read: Callable[[Any], T], path: Path) -> dict[int, T]:
        """``read`` of each accepted client's node. All calls into a client's objects come here."""
        results = {}
        for client, node in self._accepted(nodes).items():
            try:
                results[client] = read(node)
            except (DaskSetupError, MemoryError):
                raise
            except Exception as error:  # Whatever a client's object does, it is the client's.
                self._off_cpu += isinstance(error, DeviceError)
                if self._off_cpu and 2 * self._off_cpu >= self.voters:
                    raise
                self._reject(client, "unreadable", f"cannot be read: {error}", path)
        return results

    def _look(self, nodes: Nodes, path: Path, number_lists: bool) -> dict[int, Outline]:
        return self._each(nodes, lambda node: outline_of(node, number_lists), path)

    def _majority(self, votes: Iterable[T], path: Path) -> T:
        listed = list(votes)
        if not listed:
            raise NoMajorityError("none of the updates is usable")
        leader = most_common(listed)
        if 2 * listed.count(leader) > self.voters:
            return leader
        place = subscripts(path)
        leading = [
            f"{count} sent {vote if isinstance(vote, Outline) else f'the keys {quote(vote)}'}"
            for vote, count in Counter(listed).most_common(3)
        ]
        raise NoMajorityError(
            f"no strict majority of the {self.voters} updates agree on keys and shapes"
            f"{f' at {place}' if place else ''}: {', '.join(leading)}"
        )

    def _keep(
        self, nodes: Nodes, outlines: dict[int, Outline], wanted: Outline, path: Path
    ) -> Nodes:
        """The nodes that have the wanted outline. The others' clients are rejected."""
        if list(outlines.values()).count(wanted) < len(outlines):
            for client, outline in outlines.items():
                if outline.kind == "object":
                    reason = f"is {outline}, not an array or a nest of arrays"
                    self._reject(client, "unreadable", reason, path)
                elif not outline.fits(wanted):
                    kind: Kind = "shape" if outline.kind == wanted.kind == "array" else "structure"
                    self._reject(client, kind, f"is {outline}, not {wanted}", path)
        return self._accepted(nodes)

    def _keys(
        self, nodes: Nodes, outlines: dict[int, Outline], count: int, path: Path
    ) -> dict[int, tuple[Any, ...]]:
        """Each mapping's keys, up to one more than ``count``: enough to show an extra one."""
        mappings = {c: nodes[c] for c, outline in outlines.items() if outline.kind == "dict"}
        return self._each(
            mappings, lambda node: tuple(dict.fromkeys(islice(node, count + 1))), path
        )

    def _elect_keys(self, orders: dict[int, tuple[Any, ...]], path: Path) -> tuple[Any, ...]:
        sets = {order: frozenset(order) for order in set(orders.values())}
        wanted = self._majority(map(sets.__getitem__, orders.values()), path)
        keys = most_common(order for order in orders.values() if sets[order] == wanted)
        self._keep_keys(orders, keys, wanted, path)
        return keys

    def _keep_keys(
        self, orders: Nodes, keys: Sequence[Any], allowed: Collection[Any], path: Path
    ) -> None:
        for client, order in orders.items():
            if order != keys and (fault := first_difference(order, keys, allowed)):
                self._reject(client, "structure", fault[1], (*path, fault[0]))

    def _view(self, entry: Entry, leaves: Nodes, made: Nodes | None = None) -> Views:
        """The leaves, which have the entry's shape, as arrays. Some lists may be ``made`` so."""
        pairs = {client: (leaf, (made or {}).get(client)) for client, leaf in leaves.items()}
        views = self._each(pairs, lambda pair: view(pair[0], pair[1], entry.shape), entry.path)
        arrays = {client: viewed[0] for client, viewed in views.items()}
        return Views(arrays, {client: viewed[1] for client, viewed in views.items()})

    def _note_objects(self, entry: Entry, leaves: Nodes) -> Entry:
        entry.dtype, self._found[entry] = dtypes.OBJECT, Views(leaves, {})
        return entry

    def _note(self, entry: Entry, views: Views, leaves: Nodes | None = None) -> Entry:
        """Keep the arrays that are real numbers for the entry.

        If most are text or complex numbers, their ``leaves`` can only be a constant.
        """
        arrays = views.arrays
        if not all(map(dtypes.is_readable, {array.dtype for array in arrays.values()})):
            unreal = [c for c, array in arrays.items() if dtypes.canonical(array.dtype) is None]
            if leaves and entry.path and 2 * len(unreal) > self.voters:
                return self._note_objects(entry, leaves)
            for client in unreal:
                reason = f"has dtype {arrays[client].dtype.name}, not a supported real number type"
                self._reject(client, "dtype", reason, entry.path)
            arrays = self._each(arrays, dtypes.narrow_long_double, entry.path)
        self._found[entry] = Views(arrays, views.frameworks)
        return entry

    def append_rows(self) -> None:
        """Add this walk's arrays to their entries."""
        for entry, (arrays, frameworks) in self._found.items():
            if not entry.is_lazy and to_lazy in frameworks.values():
                # A lazy array among plain ones is computed, since the core reads only memory.
                arrays = self._each(arrays, np.asarray, entry.path)
            entry.rows += map(arrays.get, range(self.clients))


def _agree(nodes: Nodes, voters: int) -> bool:
    """Whether the updates would have a schema of their own."""
    with suppress(NoMajorityError):
        Walk(voters, voters).elect_schema(nodes)
        return True
    return False
