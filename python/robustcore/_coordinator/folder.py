"""A run on disk.

Every change goes the same way: write and flush its array file, commit the record that names it,
and only then remove the files that it replaces. A kill at any point leaves one whole state, and at
worst some files that no record names.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from robustcore._coordinator.arrays import ArrayFiles, Receipt, flush_folder
from robustcore._coordinator.database import FILE_NAME, DamageError, Database, hold
from robustcore._coordinator.description import Reader, Writer
from robustcore._coordinator.history import History, Record, record_from_json, record_to_json
from robustcore._coordinator.layout import Layout, Vector
from robustcore._coordinator.model import Model
from robustcore._coordinator.reading import Upload
from robustcore._coordinator.settings import Settings
from robustcore._coordinator.waiting import OpenRound
from robustcore._core import StoredFile
from robustcore._outcomes import Rejection
from robustcore._stepping import Track
from robustcore._text import quote
from robustcore.rules import Rule

_TEXT_CHARACTERS_KEPT = 1000

#: The folders that this process holds, by their real paths.
_held: weakref.WeakValueDictionary[Path, Folder] = weakref.WeakValueDictionary()
_taking_hold = threading.Lock()


@dataclass(frozen=True)
class _Filed:
    """An upload's record and, unless it was rejected, its file."""

    number: int
    receipt: Receipt | None
    file: StoredFile | None


class Folder:
    _database: Database
    _state: Receipt

    def __init__(self, path: Path) -> None:
        #: Guards the run's state in memory too, so that the two change together.
        self.lock = threading.RLock()
        self._path, self._files, self._process = path, ArrayFiles(path), os.getpid()
        self._uploads: dict[Any, _Filed] = {}
        self._latest = 0
        self._resources = ExitStack()
        self._release = weakref.finalize(self, self._resources.close)
        with _taking_hold:
            # A notebook that opens a run again still has the earlier one in a variable.
            if (earlier := _held.get(path)) and earlier._process == self._process:
                earlier.close()
            self._resources.callback(hold(path).close)
            _held[path] = self

    @classmethod
    def create(cls, where: str | os.PathLike[str], model: Model) -> Folder:
        path, writer = Path(os.path.realpath(where)), Writer()
        description = writer.run(model.layout, model.settings)
        _refuse_existing(path)
        (path / "arrays").mkdir(parents=True, exist_ok=True)
        folder = cls(path)
        with folder._closed_on_failure():
            _refuse_existing(path)
            # The database gets its name last, so that a run exists whole or not at all.
            draft = path / f"{FILE_NAME}.draft"
            for leftover in (draft, path / f"{draft.name}-journal", path / f"{FILE_NAME}-journal"):
                leftover.unlink(missing_ok=True)
            description["arrays"] = folder._files.write(writer.arrays)
            state = folder._write_state(model, 1)
            with Database.new(draft) as database:
                database.commit({"run": (1, description), "state": (1, state)})
            draft.replace(path / FILE_NAME)
            flush_folder(path)
            flush_folder(path.parent)
            folder._database = folder._resources.enter_context(Database.existing(path))
            folder._state = state["arrays"]
        return folder

    @classmethod
    def resume(
        cls, where: str | os.PathLike[str], rule: Rule | None, drop_damaged: bool
    ) -> tuple[Folder, OpenRound, History]:
        path = Path(os.path.realpath(where))
        # First, so that no lock is left in a folder that holds no run.
        Database.existing(where).close()
        folder = cls(path)
        with folder._closed_on_failure():
            database = folder._database = folder._resources.enter_context(Database.existing(path))
            description, state = database.sole_record("run"), database.sole_record("state")
            reader = Reader(folder._files.load(description["arrays"]))
            model = folder._read_state(state, *reader.run(description, rule))
            history = History(map(record_from_json, database.read("history").values()))
            waiting = OpenRound(state["round"], model)
            for number, saved in database.read("uploads").items():
                folder._resume_upload(waiting, number, saved, drop_damaged)
            receipts = [description["arrays"], folder._state]
            receipts += [filed.receipt for filed in folder._uploads.values()]
            folder._files.sweep({receipt["name"] for receipt in receipts if receipt})
        return folder, waiting, history

    def _write_state(self, model: Model, number: int) -> dict[str, Any]:
        arrays = [array for track in model.tracks for array in (track.master, *track.moments)]
        moments = [len(track.moments) for track in model.tracks]
        return {"round": number, "moments": moments, "arrays": self._files.write(arrays)}

    def _read_state(self, state: dict[str, Any], layout: Layout, settings: Settings) -> Model:
        self._state = state["arrays"]
        arrays = iter(self._files.load(self._state))
        tracks = [
            Track.at(next(arrays), group.dtype, *islice(arrays, moments))
            for group, moments in zip(layout.groups, state["moments"], strict=True)
        ]
        return Model(layout, settings, tracks)

    def _resume_upload(
        self, waiting: OpenRound, number: int, saved: dict[str, Any], drop_damaged: bool
    ) -> None:
        client, receipt, why = saved["client"], saved["arrays"], saved["rejection"]
        upload = Upload(absent=frozenset(saved["absent"]), examples=saved["examples"])
        if receipt:
            remedy = f"go on without client {quote(client)}'s update with drop_damaged=True"
            try:
                self._files.verify(receipt, remedy)
            except DamageError:
                if not drop_damaged:
                    raise
                self._database.commit({}, drop_uploads=[number])
                return
            upload.vectors = self._files.view(receipt)
        else:
            upload.rejection = Rejection(**why | {"path": tuple(why["path"])})
        file = upload.vectors[0].file if upload.vectors else None
        self._uploads[client], self._latest = _Filed(number, receipt, file), number
        waiting.put(client, upload)

    def add(self, client: Any, upload: Upload, adopt: Callable[[Any], None]) -> None:
        """Move the upload's vectors to a file. ``adopt`` is called with the id once it is safe."""
        client = _storable_id(client)
        self._check_open()
        receipt = file = None
        if upload.vectors:
            receipt = self._files.write(upload.vectors)
            upload.vectors = self._files.view(receipt)
            file = upload.vectors[0].file
        saved = {
            "client": client,
            "examples": upload.examples,
            "absent": sorted(upload.absent),
            "rejection": upload.rejection and _rejection_to_json(upload.rejection),
            "arrays": receipt,
        }
        with self._changing(receipt):
            self._latest += 1
            earlier = [self._uploads[client]] if client in self._uploads else []
            self._database.commit(
                {"uploads": (self._latest, saved)}, drop_uploads=[e.number for e in earlier]
            )
            self._uploads[client] = _Filed(self._latest, receipt, file)
            adopt(client)
            self._remove(earlier)

    @contextmanager
    def closing(self) -> Iterator[Callable[[list[Vector]], list[Any]]]:
        """Around a round's reading. It gives a way to set vectors aside, out of memory."""
        self._check_open()
        with ExitStack() as scratch:

            def set_aside(vectors: list[Vector]) -> list[Any]:
                scratch.callback(self._files.remove, receipt := self._files.write(vectors))
                stored = self._files.view(receipt)
                scratch.callback(stored[0].file.close)
                return stored

            # The core would put a changed file down to its client, and these files are ours.
            scratch.callback(self._check_uploads)
            yield set_aside

    def _check_uploads(self) -> None:
        for client, filed in self._uploads.items():
            if filed.file and filed.receipt and filed.file.has_changed():
                remedy = f"add client {quote(client)}'s update again, or open the run again"
                path = self._files.path / filed.receipt["name"]
                raise DamageError(path, "it has changed since it was written", remedy)

    def finish(self, model: Model, record: Record, adopt: Callable[[], None]) -> None:
        state = self._write_state(model, record.round + 1)
        with self._changing(state["arrays"]):
            self._database.commit(
                {"state": (1, state), "history": (record.round, record_to_json(record))},
                clear=["state", "uploads"],
            )
            earlier, self._state = self._state, state["arrays"]
            adopt()
            self._files.remove(earlier)
            self._remove_uploads()

    def drop_uploads(self, adopt: Callable[[], None]) -> None:
        with self._changing():
            self._database.commit({}, clear=["uploads"])
            adopt()
            self._remove_uploads()

    def _remove_uploads(self) -> None:
        self._remove(list(self._uploads.values()))
        self._uploads = {}

    def _remove(self, uploads: list[_Filed]) -> None:
        for filed in uploads:
            if filed.file:
                filed.file.close()
            self._files.remove(filed.receipt)

    @contextmanager
    def _changing(self, written: Receipt | None = None) -> Iterator[None]:
        """A commit and the same change in memory. Ctrl-C between the two must not part them."""
        with self.lock:
            self._check_open()
            with self._closed_on_failure(unless=OSError):
                try:
                    yield
                except OSError:
                    self._take_back(written)
                    raise

    def _take_back(self, written: Receipt | None) -> None:
        """Free a failed commit's file. One that failed only in its last flush has happened."""
        with self._closed_on_failure():
            records = [
                self._database.sole_record("state"),
                *self._database.read("uploads").values(),
            ]
        if written and written in (record["arrays"] for record in records):
            self.close()
        else:
            self._files.remove(written)

    @contextmanager
    def _closed_on_failure(self, unless: type[OSError] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, unless):
                self.close()
            raise

    def _check_open(self) -> None:
        if self._process != os.getpid():
            raise BlockingIOError(f"another process holds the run in {str(self._path)!r}")
        if not self._release.alive:
            raise ValueError(
                "this Coordinator has been closed or interrupted, or its folder opened again: "
                f"go on with Coordinator.open({str(self._path)!r})"
            )

    def close(self) -> None:
        with self.lock:
            self._release()


def _refuse_existing(path: Path) -> None:
    if (path / FILE_NAME).exists():
        raise FileExistsError(
            f"{str(path)!r} already holds a run: resume it with Coordinator.open, or choose "
            "another folder"
        )


def _storable_id(client: Any) -> int | str:
    if isinstance(client, str):
        return str.__str__(client)
    if isinstance(client, Integral):
        return int(client)
    raise TypeError(f"with a folder, a client's id must be text or an integer, got {quote(client)}")


def _rejection_to_json(why: Rejection) -> dict[str, Any]:
    def plain(key: Any) -> int | str:
        if isinstance(key, str):
            return key[:_TEXT_CHARACTERS_KEPT]
        return key if type(key) is int and key.bit_length() < 64 else quote(key)

    short = replace(
        why, reason=why.reason[:_TEXT_CHARACTERS_KEPT], path=tuple(map(plain, why.path))
    )
    return vars(short)
