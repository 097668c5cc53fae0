"""What each client did in each round, kept a column at a time."""

from __future__ import annotations

import csv
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustcore._extras import needs_extra
from robustcore._outcomes import Result
from robustcore._text import as_text, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The numbers kept for each client. NaN stands for none.
MEASURES = ("examples", "norm", "cosine", "share", "selected")
COLUMNS = ("round", "client", *MEASURES, "kind", "rejection")

_ROWS_IN_REPR = 40
_ID_CHARACTERS_SHOWN = 40
_FORMULA_STARTS = ("=", "+", "-", "@", "'", " ")


class Record(NamedTuple):
    """One finished round."""

    round: int
    clients: list[Any]
    #: A row for each of ``MEASURES``, and a column for each client.
    measures: NDArray[np.float64]
    #: The kind and the wording of each rejection, by the client's position.
    rejections: dict[int, tuple[str, str]]

    @classmethod
    def of(cls, number: int, result: Result, examples: Mapping[Any, float | None]) -> Record:
        """``examples`` has every client of the round."""
        clients, unknown = list(examples), (None, None)
        alignments, shares = result._alignments or {}, result.shares or {}
        selected = None if result.selected is None else set(result.selected)
        measures = [
            (
                count,
                *alignments.get(client, unknown),
                shares.get(client),
                None if selected is None else client in selected,
            )
            for client, count in examples.items()
        ]
        rejections = {
            position: (str(why.kind), str(why))
            for position, client in enumerate(clients if result.rejected else ())
            if (why := result.rejected.get(client))
        }
        return cls(number, clients, np.array(measures, np.float64).T, rejections)

    def rows(self) -> Iterator[dict[str, Any]]:
        each = zip(self.clients, self.measures.T.tolist(), strict=True)
        for position, (client, numbers) in enumerate(each):
            examples, norm, cosine, share, selected = (None if x != x else x for x in numbers)
            examples = int(examples) if examples and examples.is_integer() else examples
            measures = examples, norm, cosine, share, None if selected is None else bool(selected)
            rejection = self.rejections.get(position, (None, None))
            yield dict(zip(COLUMNS, (self.round, client, *measures, *rejection), strict=True))


class History:
    """What each client did in each finished round. ``print`` shows it as a table.

    These are evidence, not verdicts: large honest sites often stand out most.
    """

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._records = list(records)

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> History:
        """Read a run's history from its folder, even while another process holds that.

        Parameters
        ----------
        folder : path

        Returns
        -------
        History
        """
        from robustcore._coordinator.database import Database

        with Database.existing(folder) as database:
            return cls(map(record_from_json, database.read("history").values()))

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each client of each round, as ``pandas.DataFrame`` takes them.

        Returns
        -------
        list of dict
            With ``round``, ``client``, the ``examples`` that it claimed, its update's ``norm`` and
            ``cosine`` with the aggregate (both about the model), its ``share`` of the aggregate,
            whether the rule ``selected`` it, and its rejection's ``kind`` and wording
            (``rejection``). What does not apply is ``None``.
        """
        return [row for record in self._records for row in record.rows()]

    def to_csv(self) -> str:
        """The rows as CSV. Text that a spreadsheet would run as a formula gets a leading ``'``.

        Returns
        -------
        str
        """
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(COLUMNS)
        writer.writerows(map(_inert, row.values()) for row in self._rows_with_text_ids())
        return text.getvalue()

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        measures: Iterable[Literal["norm", "cosine", "share"]] = ("norm", "cosine", "share"),
    ) -> Figure:
        """Draw clients by rounds, with a cross on each rejection. It needs matplotlib.

        Parameters
        ----------
        path : path, optional
            Where to save the figure, in the format that its extension names.
        measures : iterable of {"norm", "cosine", "share"}, optional
            One panel for each, unless no round has it.

        Returns
        -------
        matplotlib.figure.Figure
        """
        with needs_extra("evaluation"):
            from robustcore._coordinator.plot import clients_by_rounds
        figure = clients_by_rounds(self._rows_with_text_ids(), list(measures))
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure

    def _rows_with_text_ids(self) -> list[dict[str, Any]]:
        names = as_text(client for record in self._records for client in record.clients)
        return [row | {"client": names[row["client"]]} for row in self.rows()]

    def __str__(self) -> str:
        return _table(self._rows_with_text_ids())

    def __repr__(self) -> str:
        """The latest rows only, since a notebook shows this unasked."""
        total = sum(len(record.clients) for record in self._records)
        rows = History(self._records[-_ROWS_IN_REPR:])._rows_with_text_ids()[-_ROWS_IN_REPR:]
        note = f"\n(the last {len(rows)} of {total:,} rows)" if total > len(rows) else ""
        return _table(rows) + note


def record_to_json(record: Record) -> dict[str, Any]:
    # JSON has no NaN or infinity. As text, they read back through float().
    columns = [[x if math.isfinite(x) else str(x) for x in c] for c in record.measures.tolist()]
    return {
        "round": record.round,
        "clients": record.clients,
        **dict(zip(MEASURES, columns, strict=True)),
        "rejections": [[position, *why] for position, why in record.rejections.items()],
    }


def record_from_json(saved: dict[str, Any]) -> Record:
    measures = np.array([list(map(float, saved[name])) for name in MEASURES])
    rejections = {position: (kind, text) for position, kind, text in saved["rejections"]}
    return Record(saved["round"], saved["clients"], measures, rejections)


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _table(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return "No round has finished."
    shown = [c for c in COLUMNS if c != "kind" and any(row[c] is not None for row in rows)]
    columns = []
    for name in shown:
        cells = [name, *(_cell(name, row[name]) for row in rows)]
        align = str.ljust if name in ("client", "rejection") else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(column: str, value: Any) -> str:
    if value is None:
        return "" if column == "rejection" else "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}" if column in ("cosine", "share") else f"{value:.4g}"
    text = printable(str(value))
    is_long = column == "client" and len(text) > _ID_CHARACTERS_SHOWN
    return f"{text[: _ID_CHARACTERS_SHOWN - 3]}..." if is_long else text
