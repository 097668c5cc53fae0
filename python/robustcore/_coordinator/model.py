"""The global model with its optimiser's state, and the next one after a round."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from robustcore._coordinator.layout import Layout, Packing, Vector
from robustcore._coordinator.settings import Settings
from robustcore._stepping import StepError, Track
from robustcore._updates import dtypes, values


@dataclass(frozen=True)
class Model:
    layout: Layout
    settings: Settings
    #: One for each of the layout's groups.
    tracks: list[Track]

    @classmethod
    def start(cls, layout: Layout, settings: Settings, vectors: list[Vector]) -> Model:
        tracks = [
            Track.start(vector, settings.optimizer if group.role == "parameter" else None)
            for group, vector in zip(layout.groups, vectors, strict=True)
        ]
        return cls(layout, settings, tracks)

    def copy_for_caller(self) -> Any:
        return self.layout.unpack([track.sent for track in self.tracks])

    def origin(self, packing: Packing) -> list[Vector] | None:
        """What norms are measured from. Statistics have no part in them."""
        if self.settings.sends_changes:
            return None
        return [
            packing.take(index, track.sent, self.layout.whole)
            if self.layout.groups[index].role == "parameter"
            else np.zeros(packing.sizes[index], track.sent.dtype)
            for index, track in enumerate(self.tracks)
        ]

    def after(self, aggregate: list[Vector], packing: Packing) -> Model:
        """The next model. Entries that the round left out stay, unless they are tied to another."""
        tracks = [self._moved(index, vector, packing) for index, vector in enumerate(aggregate)]
        for follower, leader in self.layout.followers(packing.absent):
            for track, earlier, columns in zip(
                tracks, self.tracks, self.layout.whole.columns, strict=True
            ):
                if follower in columns and track is not earlier:
                    for array in (track.sent, track.master, *track.moments):
                        array[columns[follower]] = array[columns[leader]]
        return Model(self.layout, self.settings, tracks)

    def _moved(self, index: int, aggregate: Vector, packing: Packing) -> Track:
        """A track in new memory, or the very same one if the round leaves it alone."""
        track, whole, group = self.tracks[index], self.layout.whole, self.layout.groups[index]
        if not aggregate.size:
            return track
        part, arrays = track, (track.master, *track.moments)
        if packing.absent:
            master, *moments = (packing.take(index, array, whole) for array in arrays)
            part = Track.at(master, group.dtype, *moments)
        if group.role == "parameter":
            part = part.step(aggregate, self.settings.sends, self.settings.optimizer)
        elif self.settings.sends == "gradients" and not aggregate.any():
            return track  # A buffer has no gradient, and zeros only hold its place.
        else:
            statistics = self._statistics(part.master, aggregate, packing.columns[index])
            if not values.all_fit(statistics, group.dtype):
                raise StepError(group.dtype)
            part = Track.at(statistics, group.dtype)
        if not packing.absent:
            return part
        pairs = zip((part.master, *part.moments), arrays, strict=True)
        master, *moments = (packing.put(index, new, old, whole) for new, old in pairs)
        return Track.at(master, group.dtype, *moments)

    def _statistics(self, earlier: Vector, aggregate: Vector, columns: dict[int, slice]) -> Vector:
        if self.settings.sends != "deltas":
            return aggregate
        with np.errstate(over="ignore"):
            total: Vector = earlier + aggregate
        if not dtypes.is_float(total.dtype) and ((total < earlier) != (aggregate < 0)).any():
            raise StepError(total.dtype)
        for number, part in columns.items():
            if self.layout.entries[number] in self.layout.variances:
                np.maximum(total[part], 0, out=total[part])
        return total
