"""Models saved as a folder, as Hugging Face's ``save_pretrained`` does."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from robustcore._files import configuration
from robustcore._files.base import (
    MAX_DESCRIPTION_BYTES,
    MAX_ENTRIES,
    BadFileError,
    Configuration,
    Contents,
    Upload,
    blame_file,
    check_limit,
)
from robustcore._text import quote

_MAX_FILES = 10_000
# Following a path takes about as long as parsing this many bytes of description.
_FINDING_COST = 2000
_STEM = r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)"
_VARIANT = r"(\.[^.]+)?"
# Older versions of diffusers put the variant before "index", and all else after it.
_INDEX = rf"{_VARIANT}\.index{_VARIANT}\.json"
#: The weights that ``from_pretrained`` looks for.
PRETRAINED = re.compile(rf"{_STEM}{_VARIANT}\.(safetensors|bin)({_INDEX})?")
# What is taken for the model, in order of preference. A trainer's folder also holds other things.
_MODEL_NAMES = (
    rf"{_STEM}\.safetensors(\.index\.json)?",
    rf"{_STEM}\.bin(\.index\.json)?",
    rf"{_STEM}{_VARIANT}\.safetensors({_INDEX})?",
    rf".*\.safetensors{_INDEX}",
    r".*\.safetensors",
    rf".*{_INDEX}",
    rf".*model{_VARIANT}\.bin",
)
# Hidden files, shards, and a trainer's earlier steps.
_NOT_A_MODEL = re.compile(r"^\.|-\d+-of-\d+\.|^checkpoint-\d+$")
# sentence-transformers saves each module after the first in a numbered folder, such as 2_Dense.
_MODULE, _MODULE_WEIGHTS = re.compile(r"\d+_\w+"), ("model.safetensors", "pytorch_model.bin")


def model_file(folder: Path) -> Path:
    """The folder's index or, for a model that needed no shards, its one file."""
    names = _names_in(folder)
    if "model_index.json" in names:
        raise BadFileError("is a diffusers pipeline; give the folder of one part, such as unet")
    if "modules.json" in names:
        for name in filter(_MODULE.fullmatch, names):
            if any(os.path.lexists(f"{folder}/{name}/{file}") for file in _MODULE_WEIGHTS):
                raise BadFileError(
                    f"is a sentence-transformers model with more weights in {quote(name)}; "
                    "give one module's weights file at a time, or save one state_dict()"
                )
    weights = _weights_among(names)
    if weights is None or weights.startswith("adapter_"):
        # PEFT saves each adapter but the default one in a folder of its name.
        named = [name for name in names if os.path.lexists(folder / name / configuration.ADAPTER)]
        if len(adapters := [*named, *filter(None, [weights])]) > 1:
            raise BadFileError(f"holds several adapters, {quote(adapters)}; give the path of one")
        if named:
            folder = _inside(folder, named[0])
            weights = _weights_among(_names_in(folder))
    if weights is None:
        raise BadFileError("is a folder with neither an index of shards nor one whole model file")
    return _inside(folder, weights)


def _names_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in islice(entries, _MAX_FILES + 1)]
    if len(names) > _MAX_FILES:
        raise BadFileError(f"holds more than {_MAX_FILES:,} files")
    return sorted(name for name in names if not _NOT_A_MODEL.search(name))


def _weights_among(names: list[str]) -> str | None:
    names = [name for name in names if name.lower().endswith((".safetensors", ".bin", ".json"))]
    for pattern in _MODEL_NAMES:
        found = list(filter(re.compile(pattern, re.IGNORECASE).fullmatch, names))
        if len(found) == 1:
            # One left from an earlier save could be either the index or the unsharded file.
            found += {found[0].removesuffix(".index.json")}.intersection(names).difference(found)
        if len(found) > 1:
            raise BadFileError(f"holds several models, {quote(found)}; give the path of one")
        if found:
            return found[0]
    return None


def is_index(path: Path) -> bool:
    return re.search(rf"{_INDEX}$", path.name, re.IGNORECASE) is not None


def read_configuration(weights: Path, upload: Upload) -> Configuration:
    """What ``from_pretrained`` would read beside these weights."""
    names = [configuration.MODEL, configuration.GENERATION]
    if weights.name.startswith("adapter_"):
        names = [configuration.ADAPTER]
    files = {}
    for name in names if PRETRAINED.fullmatch(weights.name) else ():
        if not os.path.lexists(weights.parent / name):
            break
        with _blame_part(name):
            files[name] = _read_json(_inside(weights.parent, name), upload)
    return configuration.configuration_of(files, upload)


def read_shards(
    index: Path, upload: Upload, read_file: Callable[[Path, Upload], Contents]
) -> Contents:
    with _blame_part(f"index {quote(index.name)}"):
        shard_of = _read_json(index, upload).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(n, str) for n in shard_of.values()):
        raise BadFileError("has an index without a weight_map from entries to file names")
    check_limit("entries", len(shard_of), MAX_ENTRIES)
    keys_in = defaultdict(list)
    for key, name in shard_of.items():
        keys_in[name].append(key)
    check_limit("shards", len(keys_in), _MAX_FILES)
    upload.spend(_FINDING_COST * len(keys_in))
    paths = {}
    for name in keys_in:
        with _blame_part(f"shard {quote(name)}"):
            paths[name] = _inside(index.parent, name)
    upload.paths += paths.values()
    arrays: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for name, keys in keys_in.items():
        with _blame_part(f"shard {quote(name)}"):
            shard = read_file(paths[name], upload)
            if not isinstance(shard.update, dict):
                raise BadFileError("is not a safetensors file or a state_dict")
            for key in shard.update:
                if shard_of.get(key) != name:
                    raise BadFileError(f"holds {quote(key)}, against its index")
            for key in keys:
                if key not in shard.update:
                    raise BadFileError(f"lacks {quote(key)}, against its index")
        arrays |= shard.update
        metadata |= shard.metadata
    return Contents({key: arrays[key] for key in shard_of}, metadata)


@contextmanager
def _blame_part(name: str) -> Iterator[None]:
    try:
        with blame_file("cannot be read"):
            yield
    except BadFileError as error:
        raise type(error)(f"{name} {error}") from error


def _read_json(path: Path, upload: Upload) -> dict[str, Any]:
    file = upload.open(path)
    check_limit("bytes of JSON", file.size, MAX_DESCRIPTION_BYTES)
    upload.spend(file.size)
    with blame_file("is not JSON of the right form"):
        # Given bytes, json allows for a byte-order mark and for UTF-16.
        return {**json.loads(file.read(0, file.size))}


def _inside(folder: Path, name: str) -> Path:
    """``folder / name``, unless that would let a client have some other file read as its own."""
    if Path(name).name != name or name == os.pardir:
        raise BadFileError("points outside its folder, or is not a plain file name")
    path, home = folder / name, folder.resolve()
    # The system gives up on a loop or a long chain of links much sooner than resolve() does.
    path.stat()
    allowed = [home]
    # In Hugging Face's cache, a snapshot's files link to its repository's or the cache's blobs.
    for parent in home.parents:
        if parent.name == "snapshots" and "--" in parent.parent.name:
            allowed += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    if not any(map(path.resolve().is_relative_to, allowed)):
        raise BadFileError(f"points outside its folder, through {quote(name)}")
    return path
