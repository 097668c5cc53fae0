"""Callers' and clients' values as safe text, and as strict JSON."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

_QUOTED_LENGTH = 200

_shortener = reprlib.Repr()
_shortener.maxstring = _shortener.maxother = _QUOTED_LENGTH


def quote(value: object) -> str:
    """A short, printable form of anything that a client chose, such as a key."""
    try:
        text = _shortener.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        text = f"<{type(value).__name__}>"
    return printable(text if len(text) <= _QUOTED_LENGTH else f"{text[:_QUOTED_LENGTH]}...")


def printable(text: str) -> str:
    """``text`` on one line, with control characters escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def subscripts(path: Iterable[Any]) -> str:
    """The keys that lead into a nest, as in ``['layer'][0]``."""
    return "".join(f"[{quote(key)}]" for key in path)


def as_text(clients: Iterable[Any]) -> dict[Any, str]:
    """Each id as text. If two would read alike, as ``1`` and ``"1"`` do, all are quoted."""
    names = {client: str(client) for client in clients}
    return names if len(set(names.values())) == len(names) else {c: repr(c) for c in names}


def as_json(value: Any) -> Any:
    """In the types of strict JSON, which has no infinity or NaN: those become ``None``."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {name: as_json(value[key]) for key, name in as_text(value).items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return as_json(value.tolist()) if hasattr(value, "tolist") else quote(value)
