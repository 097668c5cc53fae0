"""Writes a round's result, all or nothing, and never over an input."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from robustcore._files.base import BadFileError
from robustcore._files.configuration import Vote
from robustcore._files.formats import Format, format_of
from robustcore._files.nests import map_leaves
from robustcore._text import quote
from robustcore._updates import BFLOAT16, Batch, dtypes
from robustcore._updates.frameworks import read_array
from robustcore._updates.schema import Branch, Entry
from robustcore._updates.votes import most_common

_SAFETENSORS_METADATA = "__metadata__"


class Output:
    """A file to write to. What can be checked before the round's work is checked first."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self._name = f"the output {quote(os.fspath(out))}"
        # A link is written through, as open() would.
        self.path = Path(os.path.realpath(out))
        #: Where drafts and scratch files go.
        self.workplace = self.path if self.path.is_dir() else self.path.parent
        if not self.workplace.is_dir():
            raise FileNotFoundError(f"{self._name} is in a folder that does not exist")
        if not os.access(self.workplace, os.W_OK):
            raise PermissionError(f"{self._name} is in a folder that cannot be written to")
        self._format = self._choose_format(Path(out))
        self._format.library()

    def _choose_format(self, out: Path) -> Format:
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"{self._name} exists, and is not a regular file")
        try:
            return format_of(out)
        except BadFileError as error:
            raise ValueError(f"{self._name} {error}; for a folder, end it with a slash") from None

    def targets(self) -> list[Path]:
        """What writing may replace."""
        return [self.path]

    def refuse_inputs(self, inputs: Iterable[str | Path]) -> None:
        existing = {_identity(path) for path in self.targets() if path.exists()}
        for path in inputs:
            if existing and os.path.exists(path) and _identity(path) in existing:
                raise ValueError(f"{self._name} is also an input, and inputs are never overwritten")
            if os.path.isdir(path) and self.path.is_relative_to(os.path.realpath(path)):
                raise ValueError(f"{self._name} is inside the input {quote(os.fspath(path))}")

    def prepare(self, batch: Batch, vote: Vote) -> None:
        """Raise unless the format can keep the updates' names, shapes and dtypes."""
        schema = batch.schema
        is_named = isinstance(schema, Branch) and all(
            isinstance(key, str) and isinstance(child, Entry)
            for key, child in zip(schema.keys, schema.children, strict=True)
        )
        if isinstance(schema, Entry):
            form, choices = "one array", ".npy or .pt"
        elif is_named:
            form, choices = "named arrays", ".safetensors, .npz or .pt"
        else:
            form, choices = "a nest", ".pt"
        if self._format.holds not in (form, "any nest"):
            raise ValueError(
                f"{self._name} can only hold {self._format.holds}, but each update is {form}; "
                f"write to {choices}"
            )
        accepted = batch.accepted()
        for entry in batch.entries:
            if entry.dtype == dtypes.OBJECT and accepted:
                # The value that stands will be one that most clients sent.
                sent = [entry.rows[client] for client in accepted]
                if not most_common(map(self._format.holds_constant, sent)):
                    other = ".npz" if most_common(map(_is_array, sent)) else ".pt"
                    raise ValueError(
                        f"{self._name} cannot hold {quote(entry.name)}; write to {other}"
                    )
            if entry.result_dtype == BFLOAT16 and not self._format.has_bfloat16:
                raise ValueError(f"{self._name} cannot hold bfloat16; write to .safetensors or .pt")
            if self._format.holds == "named arrays" and (
                entry.path[0] == _SAFETENSORS_METADATA or "\0" in entry.path[0]
            ):
                raise ValueError(f"{self._name} cannot hold the name {quote(entry.path[0])}")

    def write(self, value: Any, metadata: Mapping[str, str]) -> None:
        if self._format.holds == "one array":
            arrays = _as_numpy(value)
        elif self._format.holds == "named arrays":
            arrays = {key: _as_numpy(leaf) for key, leaf in value.items()}
        else:
            arrays = map_leaves(lambda leaf, _: _as_numpy(leaf) if _is_array(leaf) else leaf, value)
        # A folder, since a library may make scratch files of its own beside the one it writes.
        with (
            self._explaining_failure(),
            tempfile.TemporaryDirectory(prefix=".robustcore-", dir=self.workplace) as folder,
        ):
            self._publish(Path(folder, "output"), arrays, metadata)

    def _publish(self, draft: Path, arrays: Any, metadata: Mapping[str, str]) -> None:
        with drafting(draft, self.path):
            self._format.write(draft, arrays, metadata)
        draft.replace(self.path)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Each library has its own exception for a full disk.
            # torch's hides the reason behind its failure to close the archive.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"{self._name} could not be written: {cause}") from error


@contextmanager
def drafting(draft: Path, target: Path) -> Iterator[None]:
    """Flush what is written to ``draft``, and give it the permissions that open() would leave."""
    draft.touch()
    mode = (target if target.exists() else draft).stat().st_mode
    yield
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.chmod(mode)


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype")


def _as_numpy(leaf: Any) -> Any:
    """With ``like=``, a result may be in any framework."""
    array = np.asarray(read_array(leaf)[0] if _is_array(leaf) else leaf, order="C")
    return array.view(BFLOAT16) if dtypes.canonical(array.dtype) == BFLOAT16 else array
