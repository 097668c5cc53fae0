"""Finds the model in a PyTorch checkpoint's pickle, and where its tensors lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustcore._files.base import (
    MAX_DESCRIPTION_BYTES,
    MAX_ENTRIES,
    BadFileError,
    Upload,
    check_limit,
)
from robustcore._files.pickles import Placeholder, unpickle
from robustcore._npy import check_shape
from robustcore._text import quote, subscripts
from robustcore._updates import BFLOAT16, dtypes
from robustcore._updates.schema import MAX_DEPTH, Path, with_metadata

# Where training scripts put the model, beside the optimizer and the epoch.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_MAPPINGS = ("dict", "collections.OrderedDict", "collections.defaultdict")
_REBUILD = "torch._utils._rebuild_"
# Each of these takes a plain tensor first.
_WRAPPERS = tuple(
    _REBUILD + name
    for name in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
)
_STORAGES = {"Bool": "?", "Char": "b", "Short": "h", "Int": "i", "Long": "q", "Byte": "B"}
_STORAGES |= {"Half": "e", "Float": "f", "Double": "d"}
# A storage's class gives its dtype. Newer dtypes have no class, and are named by the tensor.
_DTYPES: dict[str, dtypes.Dtype] = {
    "torch.BFloat16Storage": BFLOAT16,
    **{f"torch.{name}Storage": np.dtype(f"<{code}") for name, code in _STORAGES.items()},
    **{f"torch.uint{8 * size}": np.dtype(f"<u{size}") for size in (2, 4, 8)},
}
# In the units of an upload's budget, for each time that the model refers to an object.
_NODE_COST, _TENSOR_COST = 15, 40
# Budgets grow with most clients' needs, and the coordinator's files have none.
_MAX_COST = 2 * MAX_DESCRIPTION_BYTES


@dataclass(frozen=True, slots=True)
class Slot:
    """Where a tensor lies in one of the archive's records, in bytes."""

    record: str
    shape: tuple[int, ...]
    dtype: dtypes.Dtype
    offset: int
    strides: tuple[int, ...]
    #: The end of its last value.
    end: int


class ModelReader:
    """Reads one pickle. An object is paid for at each use, since a pickle can share any."""

    def __init__(self, upload: Upload) -> None:
        self._upload, self._entries = upload, 0
        self.cost = 0

    def read(self, pickled: bytes) -> Any:
        """The model, with a :class:`Slot` for each tensor."""
        return self._plain(self._model_in(unpickle(pickled, self._spend)), ())

    def _spend(self, cost: int) -> None:
        self._upload.spend(cost)
        self.cost += cost
        if self.cost > _MAX_COST:
            raise BadFileError("has a pickle that takes more work to parse than any model's")

    def _named(self, node: Any) -> dict[str, Any]:
        """What a mapping has under keys that are text."""
        named = {}
        for key, child in _pairs(node) if _is_mapping(node) else ():
            self._spend(1 + len(key) if isinstance(key, str) else 1)
            if isinstance(key, str):
                named[key] = child
        return named

    def _model_in(self, checkpoint: Any) -> Any:
        """The model alone: an optimizer's state has no place in distances."""
        top, key = self._named(checkpoint), self._upload.key
        weights = (node for name, node in top.items() if not name.endswith("_extra_state"))
        if all(map(_is_tensor, weights)) or self._metadata(checkpoint) is not None:
            return checkpoint
        if key is not None:
            if key not in top:
                raise BadFileError(f"has no key {quote(key)}, only {quote(list(top))}")
            return top[key]
        parts = {name: self._named(node) for name, node in top.items()}
        holders = [name for name, part in parts.items() if any(map(_is_tensor, part.values()))]
        usual = next((name for name in holders if name in _MODEL_KEYS), None)
        if usual is None:
            has_optimizer = any("param_groups" in part for part in parts.values())
            has_notes = any(isinstance(node, (int, float, str)) for node in top.values())
            if has_optimizer or (has_notes and (holders or any(map(parts.get, _MODEL_KEYS)))):
                raise BadFileError(
                    f"is a training checkpoint with the keys {quote(list(top))}; "
                    "say where the model is with --key or key="
                )
            return checkpoint
        # Metrics and generators' states are tensors too, but no module's, and under other names.
        models = [
            name
            for name in holders
            if name in _MODEL_KEYS
            or self._metadata(top[name]) is not None
            or parts[name].keys() == parts[usual].keys()
        ]
        if len(models) > 1:
            raise BadFileError(
                f"holds a model under each of {quote(models)}; choose with --key or key="
            )
        return top[usual]

    def _metadata(self, mapping: Placeholder) -> Any:
        return self._named(mapping.state).get("_metadata")

    def _plain(self, node: Any, keys: Path, has_tensors: bool = True) -> Any:
        self._spend(_NODE_COST + len(node) if isinstance(node, (str, bytes)) else _NODE_COST)
        self._entries += has_tensors
        check_limit("entries", self._entries, MAX_ENTRIES)
        if len(keys) > MAX_DEPTH:
            raise BadFileError(f"nests over {MAX_DEPTH} deep, or holds itself")
        if has_tensors and _is_tensor(node):
            slot = _slot(node, keys)
            self._spend(_TENSOR_COST + len(slot.record) + len(slot.shape))
            return slot
        match node:
            case None | float() | str() | bytes():
                return node
            case int() if node.bit_length() <= 64:
                return node
            case list() | tuple():
                return type(node)(
                    self._plain(child, (*keys, index), has_tensors)
                    for index, child in enumerate(node)
                )
            case Placeholder() if _is_mapping(node):
                return self._mapping(node, keys, has_tensors)
            # Protocol 2 has no opcode for bytes.
            case Placeholder("_codecs.encode", (str(text), "latin1")):
                self._spend(len(text))
                return text.encode("latin1")
            case Placeholder("__builtin__.bytes", ()):
                return b""
        what = node.name if isinstance(node, Placeholder) else f"oversized {type(node).__name__}"
        raise BadFileError(
            f"has {quote(what)} at {place(keys)}, which is never unpickled; "
            "save only the state_dict(), or say where it is with --key or key="
        )

    def _mapping(self, node: Placeholder, keys: Path, has_tensors: bool) -> Any:
        items, numbered = {}, 0
        for key, child in _pairs(node):
            if not isinstance(key, (str, int)):
                raise BadFileError("has a key that is neither text nor an integer")
            # Integers, unlike text, can be chosen so that each collides with all before it.
            numbered += isinstance(key, int)
            self._spend(numbered // 8)
            checked = self._plain(key, keys, has_tensors=False)
            items[checked] = self._plain(child, (*keys, key), has_tensors)
        metadata = self._plain(self._metadata(node), (*keys, "_metadata"), has_tensors=False)
        return with_metadata(items, metadata) if isinstance(metadata, dict) else items


def place(keys: Path) -> str:
    return subscripts(keys) or "its top level"


def _is_mapping(node: Any) -> bool:
    return isinstance(node, Placeholder) and node.name in _MAPPINGS and node.arguments is not None


def _pairs(mapping: Placeholder) -> Iterator[tuple[Any, Any]]:
    items = iter(mapping.items)
    return zip(items, items, strict=True)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Placeholder) and node.name.startswith(
        (_REBUILD, "torch._tensor._rebuild_")
    )


def _slot(tensor: Any, keys: Path) -> Slot:
    if tensor.name in _WRAPPERS:
        tensor = tensor.arguments[0]
    match tensor:
        # A subclass, or a tensor with attributes.
        case Placeholder("torch._tensor._rebuild_from_type_v2", (Placeholder(name), _, values, _)):
            tensor = Placeholder(name, values)
    # A further argument would say that the values are to be negated or conjugated.
    match tensor:
        case Placeholder("torch._utils._rebuild_tensor_v2", (storage, start, shape, steps, _, _)):
            kind = None
        case Placeholder(
            "torch._utils._rebuild_tensor_v3", (storage, start, shape, steps, _, _, kind)
        ):
            pass
        case _:
            raise BadFileError(f"has a tensor without plain, dense values at {place(keys)}")
    match storage:
        case Placeholder("persistent id", ("storage", storage_class, str(record), _, _)):
            name = (kind or storage_class).name
        case _:
            raise ValueError(f"the tensor at {place(keys)} has no storage")
    if name not in _DTYPES:
        raise BadFileError(f"has the unsupported dtype {quote(name)} at {place(keys)}")
    dtype = _DTYPES[name]
    # This comes first: check_shape hashes its shape, which nested tuples would crash or stall.
    if not all(type(n) is int and 0 <= n < 1 << 63 for n in (start, *shape, *steps)):
        raise ValueError(f"the tensor at {place(keys)} has an impossible layout")
    check_shape(shape, dtype)
    offset, strides = start * dtype.itemsize, tuple(step * dtype.itemsize for step in steps)
    reach = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    end = offset + reach + dtype.itemsize
    return Slot(f"data/{record}", tuple(shape), dtype, offset, strides, end)
