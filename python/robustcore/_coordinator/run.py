"""The public face of a run."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from robustcore._aggregate import warn_of_caveat
from robustcore._coordinator.closing import close_round
from robustcore._coordinator.history import History, Record
from robustcore._coordinator.layout import Layout
from robustcore._coordinator.model import Model
from robustcore._coordinator.reading import Upload, read_update
from robustcore._coordinator.settings import Sends, Settings
from robustcore._coordinator.waiting import OpenRound
from robustcore._outcomes import Rejection, Result
from robustcore._updates import Statistics
from robustcore._weights import read_count
from robustcore.optimizers import Optimizer
from robustcore.rules import Rule, Step

if TYPE_CHECKING:
    from robustcore._coordinator.folder import Folder


class Coordinator:
    """A training run: add each upload as it arrives, and finish the round for the next model.

    Parameters
    ----------
    model : update
        The first global model, which is copied. It is the schema and the origin, and settles each
        entry's role.
    f : int, optional
        How many clients may be hostile. Alone, it gives the recommended defence,
        ``rules.TemperedMean(f)``, and a round needs ``2f < n``. Beside ``rule``, it only sets how
        far example counts are capped.
    rule : Rule, optional
        The rule, in place of the recommended one.
    pre : iterable of Step, optional
        Steps before the rule. ``Bucketing`` has the round's number added to its seed.
    sends : {"weights", "deltas", "gradients"}, optional
        What an update is: a client's model, that less the global one, or a gradient to descend.
    optimizer : Optimizer, optional
        From :mod:`robustcore.optimizers`. By default, a step of 1 with no momentum.
    statistics : list of str or bool, optional
        As for :func:`aggregate`.
    folder : path, optional
        Keeps the run on disk for :meth:`open`, and the updates out of memory.

    Attributes
    ----------
    history : History
        What each client did in each finished round.

    Raises
    ------
    FileExistsError
        ``folder`` already holds a run.

    Examples
    --------
    >>> run = Coordinator({"w": [0.0]}, f=1)
    >>> for site, w in {"a": 1.0, "b": 2.0, "c": 1e9}.items():
    ...     run.add(site, {"w": [w]}, examples=100)
    >>> run.finish().value
    {'w': array([1.5])}
    """

    history: History

    def __init__(
        self,
        model: Any,
        f: int | None = None,
        *,
        rule: Rule | None = None,
        pre: Iterable[Step] | None = None,
        sends: Sends = "weights",
        optimizer: Optimizer | None = None,
        statistics: Statistics = True,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = Settings(f, rule, pre, sends, optimizer)
        layout, vectors = Layout.of(model, statistics)
        first, kept = Model.start(layout, settings, vectors), None
        if folder is not None:
            # Not every Python is built with SQLite.
            from robustcore._coordinator.folder import Folder

            kept = Folder.create(folder, first)
        self._begin(OpenRound(1, first), History(), kept)

    def _begin(self, waiting: OpenRound, history: History, folder: Folder | None) -> None:
        self._waiting, self.history, self._folder = waiting, history, folder
        self._lock = folder.lock if folder else threading.RLock()

    @classmethod
    def open(
        cls, folder: str | os.PathLike[str], *, rule: Rule | None = None, drop_damaged: bool = False
    ) -> Self:
        """Resume a run, with the updates that its open round had.

        An earlier ``Coordinator`` of this process on the same folder is closed.

        Parameters
        ----------
        folder : path
        rule : Rule, optional
            Takes the place of the run's own while it is open. A rule written in Python is not
            stored, and must be passed again.
        drop_damaged : bool, optional
            Go on without the open round's updates whose files are damaged.

        Returns
        -------
        Coordinator

        Raises
        ------
        OSError
            There is no run there, another process holds it, or a file is damaged.
        """
        from robustcore._coordinator.folder import Folder

        kept, waiting, history = Folder.resume(folder, rule, drop_damaged)
        run = cls.__new__(cls)
        run._begin(waiting, history, kept)
        return run

    @property
    def model(self) -> Any:
        """A new copy of the global model, whole and in the form that it was given in."""
        return self._waiting.model.copy_for_caller()

    @property
    def round(self) -> int:
        """The open round's number. The first is 1."""
        return self._waiting.number

    @property
    def pending(self) -> dict[Any, Rejection | None]:
        """The clients that the open round has heard from, each with what ``add`` returned."""
        with self._lock:
            return {client: upload.rejection for client, upload in self._waiting.uploads.items()}

    def add(
        self,
        client: Hashable,
        update: Any,
        examples: float | None = None,
        *,
        key: str | None = None,
    ) -> Rejection | None:
        """Check an update, and keep a copy for the open round. It is safe from many threads.

        Parameters
        ----------
        client : str or int
            Its id; without a folder, anything hashable. A second upload replaces the first.
        update : update or path
            One update as :func:`aggregate` takes it, or a checkpoint's path. It may leave entries
            out; ``finish`` rejects it if most clients sent those. Text is opened as a path, so
            never pass on text from a client.
        examples : number, optional
            How much data the client claims, from above 0 to ``2**53``. Claims are capped.
        key : str, optional
            Where the model is in a PyTorch checkpoint that holds more, if that is not plain.

        Returns
        -------
        Rejection or None
            Why the update is unusable, if it is. A client's fault never raises.

        Raises
        ------
        OSError
            The folder cannot take the update. The round is as it was.
        """
        model = self._waiting.model
        count = None if examples is None else read_count(examples)
        if isinstance(count, str):
            upload = Upload(rejection=Rejection("out_of_range", count))
        else:
            upload = read_update(model.layout, update, model.settings.sends_changes, key)
            upload.examples = count
        if self._folder:
            self._folder.add(client, upload, lambda name: self._waiting.put(name, upload))
        with self._lock:
            if not self._folder:
                self._waiting.put(client, upload)
            self._waiting.measure_if_due(upload.absent)
        return upload.rejection

    def finish(self, *, rule: Rule | None = None, pre: Iterable[Step] | None = None) -> Result[Any]:
        """Aggregate the open round, step the model, and open the next round.

        If this raises, nothing has changed: add more updates, or call :meth:`drop_round`.

        Parameters
        ----------
        rule : Rule, optional
            For this round alone. An update in it, such as FLTrust's, is in the clients' form.
        pre : iterable of Step, optional
            For this round alone.

        Returns
        -------
        Result
            As from :func:`aggregate`, but its ``value`` is a copy of the new model.

        Raises
        ------
        ValueError
            The usable updates are too few for the rule, or the step is not finite.
        OSError
            The folder cannot take the round, or an update in it has been damaged.
        """
        with self._lock, ExitStack() as closing:
            waiting, folder = self._waiting, self._folder
            set_aside = closing.enter_context(folder.closing()) if folder else list
            try:
                result, model = close_round(waiting, rule, pre, set_aside)
                closing.close()
                # Before anything changes, as the caller may have made warnings errors.
                warn_of_caveat(result)
                examples = {client: upload.examples for client, upload in waiting.uploads.items()}
                record = Record.of(waiting.number, result, examples)

                def adopt() -> None:
                    self._waiting = waiting.next_round(model)
                    self.history._records.append(record)

                if folder:
                    folder.finish(model, record, adopt)
                else:
                    adopt()
            except BaseException:
                waiting.forget_strangers()
                raise
        return result

    def drop_round(self) -> None:
        """Forget the open round's updates. The model and the round's number stay."""

        def adopt() -> None:
            self._waiting = OpenRound(self._waiting.number, self._waiting.model)

        with self._lock:
            if self._folder:
                self._folder.drop_uploads(adopt)
            else:
                adopt()

    def close(self) -> None:
        """Let another process open the folder. Nothing is lost without this call."""
        if self._folder:
            self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        chain = self._waiting.model.settings.chain()
        stages = " then ".join(map(repr, chain.stages))
        return f"<Coordinator by {stages}: round {self.round}, {len(self.pending)} uploads>"
