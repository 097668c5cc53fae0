"""Updates measured against each other as they arrive, so that closing a round needs few reads."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustcore import _core
from robustcore._updates.schema import Entry
from robustcore.rules._chain import Chain

# A panel reads every earlier update, so small ones add up; and the last is measured while the
# caller waits, so large ones delay the result.
_LEAST_PANEL, _LARGEST_PANEL, _PANELS = 16, 32, 10
# Fewer updates than this take hardly longer to measure than one does.
_FEW = 6


class Table:
    """The squared distances of one round's updates, and their products about one origin."""

    def __init__(self) -> None:
        self._places: dict[Hashable, int] = {}
        self._free: list[int] = []
        #: Distances and products, for each two places.
        self._cells = np.zeros((2, 0, 0))

    @staticmethod
    def serves(chain: Chain, columns: int) -> bool:
        """Whether a table would save this chain any reads of updates with so many parameters."""
        measures = any(stage._profile.measures for stage in chain.stages)
        return measures and columns >= _core.MIN_GRAM_COLUMNS

    def is_due(self, pending: int, expected: int) -> bool:
        """Whether so many unmeasured updates make a panel, in a round of about ``expected``."""
        known = len(self._places)
        awaited = expected - known - pending
        panel = min(max(_LEAST_PANEL, known // _PANELS), _LARGEST_PANEL)
        if awaited == 1:  # Leave only the last for the caller to wait on.
            panel = _FEW
        elif awaited > 2 * panel:
            panel *= 2
        return pending >= panel and known + pending <= _core.MAX_GEOMETRY_ROWS

    def forget(self, key: Hashable) -> None:
        if key in self._places:
            self._free.append(self._places.pop(key))

    def extend(self, keys: Sequence[Hashable], layers: list[Entry], origin: int | None) -> None:
        """Measure the updates that it lacks against all. ``keys`` names the layers' first rows."""
        self._extend(dict(enumerate(keys)), layers, origin)

    def matrices(
        self, keys: Sequence[Hashable], rows: list[int], layers: list[Entry], origin: int | None
    ) -> NDArray[np.float64] | None:
        """The cells of all ``keys``, which hold for those in ``rows``; ``None`` if they cannot."""
        if len(keys) > _core.MAX_GEOMETRY_ROWS or not self._extend(
            {row: keys[row] for row in rows}, layers, origin
        ):
            return None
        places = [self._places.get(key, 0) for key in keys]
        if places == list(range(len(keys))):
            return self._cells[:, : len(keys), : len(keys)]
        return self._cells.take(places, axis=1).take(places, axis=2)

    def _extend(self, keys: dict[int, Any], layers: list[Entry], origin: int | None) -> bool:
        new = [row for row, key in keys.items() if key not in self._places]
        if not new:
            return bool(keys)
        rows = new + [row for row, key in keys.items() if key in self._places]
        values, flaws = _core.measure_panel(layers, rows, len(new), origin)
        if flaws:  # A file has changed. The round's own passes will say whose.
            return False
        for row in new:
            self._places[keys[row]] = self._free.pop() if self._free else len(self._places)
        size, needed = self._cells.shape[1], len(self._places) + len(self._free)
        if needed > size:
            grown = np.zeros((2, 2 * needed, 2 * needed))
            grown[:, :size, :size], self._cells = self._cells, grown
        places = np.array([self._places[keys[row]] for row in rows])
        panel = values.reshape(2, len(new), len(rows))
        self._cells[:, places[: len(new), None], places] = panel
        self._cells[:, places[:, None], places[: len(new)]] = panel.transpose(0, 2, 1)
        return True
