"""Rules and steps as they are typed on the command line: ``name`` or ``name:key=value,...``."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from typing import Any, TypeVar, get_args, get_type_hints

from robustcore._text import quote
from robustcore._weights import Weights
from robustcore.rules import RULES, STEPS, Rule, Step

S = TypeVar("S")

# Only a comma before "key=" ends a value, so a list of weights or a path may hold commas.
_BETWEEN_SETTINGS = re.compile(r",(?=\s*[\w-]+\s*=)")
# Not the plus of a number, such as radius=1e+3.
BETWEEN_STAGES = re.compile(r"\+(?=\s*[A-Za-z])")


def parse_rule(text: str, f: int | None) -> Rule:
    """The rule that ``text`` names, with ``f`` if it takes one and ``text`` gives none.

    >>> parse_rule("multi-krum:m=5", f=2)
    MultiKrum(f=2, m=5)
    """
    return parse(text, f, RULES, "rule")


def parse_step(text: str, f: int | None) -> Step:
    """The step that ``text`` names, with ``f`` if it takes one and ``text`` gives none.

    >>> parse_step("bucketing:size=2,seed=7", f=2)
    Bucketing(size=2, seed=7)
    """
    return parse(text, f, STEPS, "step")


def list_stages(classes: Mapping[str, type]) -> str:
    """One line of ``--help`` for each rule or step, with its settings and their defaults."""
    lines = []
    for name, stage in classes.items():
        settings = ", ".join(map(_describe, fields(stage)))
        lines.append(f"  {name.replace('_', '-'):<20}{settings}".rstrip())
    return "\n".join(lines)


def _describe(field: Field[Any]) -> str:
    if field.default is MISSING:
        return field.name
    return f"[{field.name}]" if field.default is None else f"[{field.name}={field.default}]"


def identifier(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def parse(text: str, f: int | None, classes: Mapping[str, type[S]], noun: str) -> S:
    """The value of one of ``classes``, all dataclasses, that ``text`` describes."""
    typed_name, _, listed = text.partition(":")
    name = identifier(typed_name)
    if name not in classes:
        names = ", ".join(known.replace("_", "-") for known in sorted(classes))
        raise ValueError(f"there is no {noun} {quote(typed_name)}; choose from {names}")
    known = {field.name: field for field in fields(classes[name])}  # type: ignore[arg-type]
    hints = get_type_hints(classes[name])
    settings: dict[str, Any] = {}
    for setting in _BETWEEN_SETTINGS.split(listed) if listed else ():
        typed_key, equals, value = setting.partition("=")
        key = identifier(typed_key)
        if not equals or key not in known:
            takes = ", ".join(f"{other}=..." for other in known) or "no settings"
            raise ValueError(f"{name} takes {takes}, got {quote(setting)}")
        if key in settings:
            raise ValueError(f"{name} was given {key} twice")
        settings[key] = convert(key, hints[key], value.strip())
    # beta is the trimmed mean's other way to say f.
    if f is not None and "f" in known and "beta" not in settings:
        settings.setdefault("f", f)
    for key, field in known.items():
        if key not in settings and field.default is MISSING:
            mend = "pass -f" if key == "f" else f"write {typed_name}:{key}=..."
            raise ValueError(f"{name} needs {key}: {mend}")
    return classes[name](**settings)


def convert(name: str, hint: Any, text: str) -> Any:
    """``text`` as the type ``hint``. Names and paths stay text."""
    kinds = get_args(hint) or (hint,)
    try:
        if hint == Weights:
            wanted = "numbers with commas between"
            return [float(weight) for weight in text.split(",")]
        wanted = "a number" if float in kinds else "an integer"
        return float(text) if float in kinds else int(text) if int in kinds else text
    except ValueError:
        raise ValueError(f"{name} must be {wanted}, got {quote(text)}") from None
