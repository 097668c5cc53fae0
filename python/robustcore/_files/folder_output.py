"""Writes a result as a folder that Hugging Face's ``from_pretrained`` loads."""

import filecmp
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustcore._files.configuration import ADAPTER, MODEL, Vote
from robustcore._files.folders import PRETRAINED
from robustcore._files.formats import FORMATS, Format
from robustcore._files.output import Output, drafting
from robustcore._text import quote
from robustcore._updates import Batch

SHARD_BYTES = 5 * 10**9
_SHARD = r"-\d{5}-of-\d{5}\.safetensors"


def output_at(out: str | os.PathLike[str]) -> Output:
    is_folder = os.fspath(out).endswith(("/", os.sep)) or os.path.isdir(out)
    return FolderOutput(out) if is_folder else Output(out)


class FolderOutput(Output):
    """Of a folder that exists, only the earlier model's own files are touched."""

    _configs: dict[str, Any]
    _stem: str

    def _choose_format(self, out: Path) -> Format:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self._name} exists, and is not a folder")
        return FORMATS[".safetensors"]

    def _present(self, pattern: str) -> list[str]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return sorted(name for name in names if re.fullmatch(pattern, name))

    def targets(self) -> list[Path]:
        names = self._present(rf"{PRETRAINED.pattern}|.*{_SHARD}|.*config\.json")
        return [self.path, *(self.path / name for name in names)]

    def prepare(self, batch: Batch, vote: Vote) -> None:
        super().prepare(batch, vote)
        self._configs = vote.files()
        if ADAPTER in self._configs:
            self._stem = "adapter_model"
        else:
            is_diffusers = "_class_name" in self._configs[MODEL]
            self._stem = "diffusion_pytorch_model" if is_diffusers else "model"
        self._earlier()

    def _earlier(self) -> list[str]:
        """The files that the result replaces, beginning with the one that a loader looks for."""
        names = self._present(rf"{self._stem}\.safetensors(\.index\.json)?")
        if names:
            names += self._present("|".join(map(re.escape, self._configs)))
        # Deleting these could lose the user's work, and they could be loaded if they stayed.
        for name in self._present("|".join([PRETRAINED.pattern, MODEL, ADAPTER, *self._configs])):
            if name not in names or not (self.path / name).is_file():
                raise ValueError(
                    f"{self._name} holds {quote(name)}, which is no part of an earlier result of "
                    "this kind; remove it, or write to another folder"
                )
        return names + self._present(self._stem + _SHARD)

    def _publish(self, draft: Path, arrays: Any, metadata: Mapping[str, str]) -> None:
        # PEFT reads no shards.
        shards = [arrays] if ADAPTER in self._configs else _split(arrays)
        entrance, documents = f"{self._stem}.safetensors", dict(self._configs)
        weights = {entrance: arrays}
        if len(shards) > 1:
            weights = {
                f"{self._stem}-{number:05}-of-{len(shards):05}.safetensors": shard
                for number, shard in enumerate(shards, 1)
            }
            documents[entrance := f"{entrance}.index.json"] = {
                "metadata": {"total_size": sum(array.nbytes for array in arrays.values())},
                "weight_map": {key: name for name, shard in weights.items() for key in shard},
            }
        draft.mkdir()
        for name, shard in weights.items():
            with drafting(draft / name, self.path / name):
                self._format.write(draft / name, shard, {"format": "pt", **metadata})
        for name, document in documents.items():
            with drafting(draft / name, self.path / name):
                (draft / name).write_text(json.dumps(document, indent=2) + "\n")
        if self.path.exists():
            self._swap_in(draft, sorted([*weights, *documents], key=entrance.__eq__))
        else:
            draft.rename(self.path)

    def _swap_in(self, draft: Path, names: list[str]) -> None:
        """What a loader looks for goes first and comes last, so it never finds a mixed model."""
        earlier = self._earlier()
        for name in self._configs.keys() & earlier:
            if filecmp.cmp(draft / name, self.path / name, shallow=False):
                earlier.remove(name)
                names.remove(name)
        if earlier == names and len(names) == 1:
            (draft / names[0]).replace(self.path / names[0])
            return
        # Not in the draft's folder, which is deleted even if putting these back is cut short.
        aside = Path(tempfile.mkdtemp(prefix=".robustcore-earlier-", dir=self.path))
        moves = [(self.path / name, aside / name) for name in earlier]
        moves += [(draft / name, self.path / name) for name in names]
        try:
            for source, target in moves:
                source.rename(target)
        except BaseException:
            for source, target in reversed(moves):
                if not os.path.lexists(source):
                    target.rename(source)
            aside.rmdir()
            raise
        shutil.rmtree(aside)


def _split(arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
    shards: list[dict[str, Any]] = []
    room = -1
    for key, array in arrays.items():
        if array.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][key] = array
        room -= array.nbytes
    return shards
