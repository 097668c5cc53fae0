"""The rules and attacks that take part: the caller's or the usual ones, checked and labelled."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any, TypeAlias, TypeVar

from robustcore import attacks, rules
from robustcore._text import quote
from robustcore.attacks import Attack
from robustcore.evaluation._sides import Attackers, Defence
from robustcore.rules import Rule, Step
from robustcore.rules._base import Stage
from robustcore.rules._chain import Chain

T = TypeVar("T")

#: A rule, or a list of steps that ends in a rule.
Candidate: TypeAlias = Rule | Sequence[Rule | Step]
Candidates: TypeAlias = Candidate | Iterable[Candidate] | Mapping[str, Candidate]
Attacks: TypeAlias = Attack | Iterable[Attack] | Mapping[str, Attack]
DefencesGiven: TypeAlias = (
    Defence | Candidate | Iterable[Defence | Candidate] | Mapping[str, Defence | Candidate]
)
AttackersGiven: TypeAlias = (
    Attackers | Attack | Iterable[Attackers | Attack] | Mapping[str, Attackers | Attack]
)

#: The label of a round or a run with no attack.
NO_ATTACK = "none"

USUAL_DEFENCES = {"fedavg": Defence(rules.Mean(), f=0), "recommended": Defence()}
USUAL_ATTACKERS = (
    attacks.SignFlip(1),
    attacks.SignFlip(5),
    attacks.ALittleIsEnough(1.5),
    attacks.MinMax(),
    attacks.Mimic(),
)
USUAL_ATTACKS = (
    attacks.SignFlip(),
    attacks.Gaussian(),
    attacks.ALittleIsEnough(),
    attacks.Mimic(),
    attacks.MinMax(),
    attacks.MinSum(),
    attacks.SingleCoordinate(),
    attacks.NonFinite(),
)


def usual_rules(f: int) -> list[Candidate]:
    return [
        rules.Mean(),
        rules.Median(),
        rules.TrimmedMean(f),
        rules.Krum(f),
        rules.MultiKrum(f),
        rules.Bulyan(f),
        rules.GeometricMedian(),
        [rules.NNM(f), rules.TrimmedMean(f)],
        rules.TemperedMean(f),
    ]


def name_rules(candidates: Candidates, f: int | None) -> dict[str, Chain]:
    """Each chain by its label, which shows a stage's ``f`` only if that is not ``f``."""
    return _labelled(
        "rules",
        candidates,
        _chain,
        lambda chain: "+".join(_label(stage, f) for stage in chain.stages),
    )


def name_attacks(given: Attacks) -> dict[str, Attack]:
    return _unreserved(_labelled("attacks", given, _attack, _label))


def name_defences(given: DefencesGiven, f: int) -> dict[str, Defence]:
    def convert(item: Any) -> Defence:
        if isinstance(item, Defence):
            return item
        chain = _chain(item)
        return Defence(chain.rule, chain.steps)

    def label(defence: Defence) -> str:
        if isinstance(rule := defence.rule, Rule):
            last = _label(rule, f)
        else:
            last = "recommended" if rule is None else getattr(rule, "__name__", "custom")
        stages = "+".join([*(_label(step, f) for step in defence.pre or ()), last])
        return _with_options(stages, defence, "rule", "pre")

    return _labelled("defences", given, convert, label)


def name_attackers(given: AttackersGiven, baseline: bool) -> dict[str, Attackers | None]:
    """With ``baseline``, no attack comes first, and may be all that there is."""

    def convert(item: Any) -> Attackers:
        return item if isinstance(item, Attackers) else Attackers(_attack(item))

    def label(attackers: Attackers) -> str:
        name = str(attackers.poison) if attackers.attack is None else _label(attackers.attack)
        return _with_options(name, attackers, "attack", "poison")

    named: dict[str, Attackers | None] = {NO_ATTACK: None} if baseline else {}
    if not (baseline and isinstance(given, Sized) and not len(given)):
        attacked = _labelled("attacks", given, convert, label)
        named |= _unreserved(attacked)
    return named


def _unreserved(named: dict[str, T]) -> dict[str, T]:
    if NO_ATTACK in named:
        raise ValueError(f"the label {NO_ATTACK!r} is kept for the round with no attack")
    return named


def _with_options(label: str, side: Defence | Attackers, *shown: str) -> str:
    options = {name: value for name, value in settings(side).items() if name not in shown}
    return f"{label} [{describe(options)}]" if options else label


def _chain(candidate: Any) -> Chain:
    *steps, rule = candidate if isinstance(candidate, list | tuple) and candidate else [candidate]
    if not isinstance(rule, Rule) or not all(isinstance(step, Step) for step in steps):
        raise TypeError(
            "each of rules must be a rule value, or a list of steps that ends in one, as in "
            f"[rules.Median(), [rules.NNM(2), rules.Krum(2)]]; got {quote(candidate)}"
        )
    return Chain(rule, tuple(steps))


def _attack(attack: Any) -> Attack:
    if not isinstance(attack, Attack):
        raise TypeError(
            f"each of attacks must be a value such as attacks.SignFlip(), got {quote(attack)}"
        )
    return attack


def _labelled(
    what: str, given: Any, convert: Callable[[Any], T], label: Callable[[T], str]
) -> dict[str, T]:
    if isinstance(given, Mapping):
        pairs = [(str(name), convert(item)) for name, item in given.items()]
    else:
        is_listing = isinstance(given, Iterable) and not isinstance(given, str)
        pairs = [(label(item), item) for item in map(convert, given if is_listing else [given])]
    if not pairs:
        raise ValueError(f"{what} is empty")
    named: dict[str, T] = {}
    for name, item in pairs:
        if name in named:
            raise ValueError(
                f"two of the {what} are both {quote(name)}; drop one, or name them in a dict"
            )
        named[name] = item
    return named


def settings(value: Any) -> dict[str, Any]:
    """The public attributes of a rule, step or attack that differ from their defaults."""
    defaults = {field.name: field.default for field in fields(value)} if is_dataclass(value) else {}
    held = {name: getattr(value, name) for name in [*defaults, *vars(value)]}
    return {
        name: setting
        for name, setting in held.items()
        if name != "name"
        and not name.startswith("_")
        and not (name in defaults and _is_same(setting, defaults[name]))
    }


def _is_same(setting: Any, default: Any) -> bool:
    return setting is default or (_is_brief(setting) and repr(setting) == repr(default))


def _is_brief(setting: Any) -> bool:
    if isinstance(setting, tuple):
        return all(isinstance(part, int | str) for part in setting)  # A client's id, say.
    return isinstance(setting, Number | str | None)


def describe(chosen: Mapping[str, Any]) -> str:
    """Settings as text. Those that hold data, such as weights or an update, are only named."""
    return ", ".join(f"{key}={value}" if _is_brief(value) else key for key, value in chosen.items())


def _label(value: Stage | Attack, f: int | None = None) -> str:
    chosen = settings(value)
    if f is None or chosen.get("f") == f:
        chosen.pop("f", None)
    return f"{value.name}({describe(chosen)})" if chosen else value.name
