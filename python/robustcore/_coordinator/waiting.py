"""The open round's uploads, which are measured against each other while others are awaited."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from robustcore._coordinator.layout import Absent
from robustcore._coordinator.model import Model
from robustcore._coordinator.reading import Upload
from robustcore._running import Table
from robustcore.rules._chain import Chain


@dataclass
class _Alike:
    """The usable uploads that leave the same entries out, and so can be compared."""

    #: ``None`` if the run's rule has no use for one.
    table: Table | None
    vectors: dict[Any, list[Any]] = field(default_factory=dict)
    unmeasured: set[Any] = field(default_factory=set)


class OpenRound:
    def __init__(self, number: int, model: Model, expected: int = 0) -> None:
        self.number, self.model = number, model
        #: A guess at how many usable uploads will come. It affects only when they are measured.
        self._expected = expected
        #: By client, in the order of arrival.
        self.uploads: dict[Any, Upload] = {}
        self._alike: dict[Absent, _Alike] = {}

    def next_round(self, model: Model) -> OpenRound:
        usable = sum(upload.rejection is None for upload in self.uploads.values())
        return OpenRound(self.number + 1, model, usable)

    def put(self, client: Any, upload: Upload) -> None:
        if (earlier := self.uploads.pop(client, None)) and earlier.vectors:
            alike = self._alike[earlier.absent]
            del alike.vectors[client]
            alike.unmeasured.discard(client)
            if alike.table:
                alike.table.forget(client)
        self.uploads[client] = upload
        if upload.vectors:
            if upload.absent not in self._alike:
                is_served = self._is_served(self.model.settings.chain(), upload.absent)
                self._alike[upload.absent] = _Alike(Table() if is_served else None)
            alike = self._alike[upload.absent]
            alike.vectors[client] = upload.vectors
            alike.unmeasured.add(client)

    def measure_if_due(self, absent: Absent) -> None:
        alike = self._alike.get(absent)
        if not (
            alike and alike.table and alike.table.is_due(len(alike.unmeasured), self._expected)
        ):
            return
        packing = self.model.layout.packing(absent)
        origin = self.model.origin(packing)
        layers = self.model.layout.layers(packing, [*alike.vectors.values(), origin])
        alike.table.extend(
            list(alike.vectors),
            [layer for layer in layers if layer.role == "parameter"],
            None if origin is None else len(alike.vectors),
        )
        alike.unmeasured.clear()

    def table_for(self, chain: Chain, absent: Absent) -> Table | None:
        alike = self._alike.get(absent)
        return alike.table if alike and self._is_served(chain, absent) else None

    def forget_strangers(self) -> None:
        """After a failed closing, which may have measured uploads that were cut to fit."""
        for alike in self._alike.values():
            if alike.table:
                for client in self.uploads.keys() - alike.vectors.keys():
                    alike.table.forget(client)

    def _is_served(self, chain: Chain, absent: Absent) -> bool:
        layout = self.model.layout
        return Table.serves(chain, layout.parameters_in(layout.packing(absent)))
