"""A run's schema and settings as JSON and arrays. Reading them back runs none of a user's code."""

from __future__ import annotations

import sys
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustcore import optimizers, rules
from robustcore._coordinator.layout import Layout
from robustcore._coordinator.settings import Settings
from robustcore._text import quote
from robustcore._updates import dtypes, frameworks
from robustcore._updates.schema import Branch, Entry, Node, Path
from robustcore.rules._base import Stage

_FRAMEWORKS: dict[str, frameworks.Framework] = {
    "numpy": frameworks.to_numpy,
    "number": frameworks.to_scalar,
    "list": frameworks.to_list,
    "tuple": frameworks.to_tuple,
    "torch": frameworks.to_torch,
    "jax": frameworks._to_jax,
}
_FRAMEWORK_NAMES = {framework: name for name, framework in _FRAMEWORKS.items()}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_OPTIMIZERS = {name: getattr(optimizers, name) for name in ("SGD", "Adam", "Yogi", "Adagrad")}


class Writer:
    """Gives JSON, in which an array is its place in ``arrays``."""

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []

    def run(self, layout: Layout, settings: Settings) -> dict[str, Any]:
        optimizer = settings.optimizer
        if optimizer and type(optimizer) not in _OPTIMIZERS.values():
            raise TypeError(f"a folder can only keep the optimisers {', '.join(_OPTIMIZERS)}")
        return {
            "schema": self._node(layout.schema),
            "ties": layout.ties,
            "f": settings.f,
            "rule": settings.rule and self._stage(settings.rule),
            "pre": list(map(self._stage, settings.chain().steps)),
            "sends": settings.sends,
            "optimizer": optimizer and [type(optimizer).__name__, asdict(optimizer)],
        }

    def _stage(self, stage: Stage) -> dict[str, Any]:
        if type(stage) not in (rules.RULES.get(stage.name), rules.STEPS.get(stage.name)):
            if isinstance(stage, rules.Step):
                raise TypeError(f"a folder can only keep built-in steps, got {quote(stage)}")
            return {"python": type(stage).__name__}
        fields = {field.name: self.value(getattr(stage, field.name)) for field in stage._fields()}
        return {"name": stage.name, "parameters": fields}

    def _node(self, node: Node) -> Any:
        if isinstance(node, Entry):
            return {
                "shape": node.shape,
                "dtype": dtypes.name(node.dtype),
                "framework": _FRAMEWORK_NAMES.get(node.framework, "numpy"),
                "role": node.role,
                "value": self.value(node.value),
            }
        return node and {
            "container": [node.container.__module__, node.container.__qualname__],
            "fields": getattr(node.container, "_fields", None),
            "keys": None if isinstance(node.keys, range) else list(map(self.value, node.keys)),
            "children": list(map(self._node, node.children)),
            "metadata": self.value(node.metadata),
        }

    def value(self, value: Any) -> Any:
        """JSON's own text, integers, booleans and null; anything else as ``[kind, ...]``."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind in (float, complex):
            return [kind.__name__, repr(value)]
        if kind in (bytes, bytearray, BytesIO):
            data = value.getvalue() if kind is BytesIO else bytes(value)
            return [kind.__name__, self._keep(np.frombuffer(data, np.uint8))]
        if isinstance(value, Mapping):
            pairs = [[self.value(key), self.value(item)] for key, item in value.items()]
            return ["OrderedDict" if kind is OrderedDict else "dict", pairs]
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return [name, list(map(self.value, value))]
        if isinstance(value, np.generic):
            return ["scalar", self._keep(np.asarray(value))]
        if (kind.__module__, kind.__name__) in (("torch", "dtype"), ("torch", "qscheme")):
            return ["torch", str(value).removeprefix("torch.")]
        with suppress(TypeError):
            array, framework = frameworks.read_array(value)
            return [
                "array",
                self._keep(np.asarray(array)),
                _FRAMEWORK_NAMES.get(framework, "numpy"),
            ]
        raise TypeError(
            f"a folder holds no pickles, and so cannot keep {quote(value)}: use text, bytes, "
            "numbers or arrays in its place, or leave it out"
        )

    def _keep(self, array: NDArray[Any]) -> int:
        if array.dtype.hasobject:
            raise TypeError("a folder holds no pickles, and so cannot keep an array of objects")
        is_bfloat16 = dtypes.canonical(array.dtype) == dtypes.BFLOAT16
        self.arrays.append(array.view(dtypes.BFLOAT16) if is_bfloat16 else array)
        return len(self.arrays) - 1


class Reader:
    """Undoes what a :class:`Writer` did."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self._arrays = arrays

    def run(self, saved: dict[str, Any], rule: rules.Rule | None) -> tuple[Layout, Settings]:
        if rule is None and saved["rule"] and "python" in saved["rule"]:
            raise ValueError(
                f"this run's rule, {saved['rule']['python']}, is written in Python, and a folder "
                "holds no code: pass it again, as in Coordinator.open(folder, rule=...)"
            )
        if rule is None and saved["rule"]:
            rule = self._stage(saved["rule"], rules.RULES)
        pre = [self._stage(step, rules.STEPS) for step in saved["pre"] or ()]
        name, parameters = saved["optimizer"] or (None, {})
        optimizer = name and _OPTIMIZERS[name](**parameters)
        settings = Settings(saved["f"], rule, pre, saved["sends"], optimizer)
        return Layout(self._node(saved["schema"], ()), saved["ties"]), settings

    def _stage(self, saved: dict[str, Any], kinds: Mapping[str, Any]) -> Any:
        return kinds[saved["name"]](**{k: self.value(v) for k, v in saved["parameters"].items()})

    def _node(self, saved: Any, path: Path) -> Node:
        if saved is None:
            return None
        if "shape" in saved:
            return Entry(
                path,
                tuple(saved["shape"]),
                _dtype(saved["dtype"]),
                _framework(saved["framework"]),
                role=saved["role"],
                value=self.value(saved["value"]),
            )
        children, names = saved["children"], saved["keys"]
        keys = range(len(children)) if names is None else tuple(map(self.value, names))
        nodes = [self._node(child, (*path, key)) for key, child in zip(keys, children, strict=True)]
        return Branch(_container(saved), keys, nodes, self.value(saved["metadata"]))

    def value(self, saved: Any) -> Any:
        if not isinstance(saved, list):
            return saved
        kind, held, *more = saved
        if kind in ("float", "complex"):
            return float(held) if kind == "float" else complex(held)
        if kind in ("dict", "OrderedDict"):
            pairs = ((self.value(key), self.value(item)) for key, item in held)
            return dict(pairs) if kind == "dict" else OrderedDict(pairs)
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(self.value, held))
        if kind == "torch":
            return getattr(import_module("torch"), held)
        array = self._arrays[held].copy()
        if kind in ("array", "scalar"):
            return array[()] if kind == "scalar" else _framework(more[0])(array)
        return {"bytes": bytes, "bytearray": bytearray, "BytesIO": BytesIO}[kind](array.tobytes())


def _dtype(name: str) -> dtypes.Dtype:
    if name != "bfloat16":
        return np.dtype(name)
    # With it imported, a NumPy model has a dtype that NumPy can compute with.
    with suppress(ModuleNotFoundError):
        import_module("ml_dtypes")
    return dtypes.BFLOAT16


def _framework(name: str) -> frameworks.Framework:
    if name in ("torch", "jax"):
        import_module(name)
    return _FRAMEWORKS[name]


def _container(saved: dict[str, Any]) -> type[Any]:
    """The class, if its module has been imported, or else a plain one like it."""
    module, name = saved["container"]
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    is_sequence = saved["keys"] is None
    if isinstance(found, type) and issubclass(found, list | tuple if is_sequence else Mapping):
        return found
    if saved["fields"] is not None:
        return namedtuple(name.rpartition(".")[2], saved["fields"], rename=True)
    return list if is_sequence else dict
