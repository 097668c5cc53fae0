"""What a round gives back: its result, its rejections, its errors and its warnings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, Literal

from robustcore._text import as_json, as_text, printable, quote, subscripts

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from robustcore.rules import Rule, Step

    Value = TypeVar("Value", covariant=True, default=Any)
else:
    from typing import TypeVar

    Value = TypeVar("Value", covariant=True)

Kind = Literal[
    "missing", "unreadable", "structure", "shape", "dtype", "non_finite", "out_of_range", "constant"
]

_CLIENTS_NAMED = 20


@dataclass(frozen=True)
class Rejection:
    """Why an update was unusable. ``str()`` gives one printable line.

    A caller that fails to decode an update may put a ``Rejection`` in its place. That client then
    counts as invalid, where ``None`` would count as missing.
    """

    kind: Kind
    #: What is wrong, in words.
    reason: str
    #: The keys and indices that lead to the entry at fault.
    path: tuple[Any, ...] = ()
    #: The row-major index in that entry of the first unusable value.
    position: int | None = None

    @property
    def key(self) -> Any:
        """The entry's key; its whole path in a deeper nest; ``None`` for the update itself."""
        return self.path[0] if len(self.path) == 1 else self.path or None

    def __str__(self) -> str:
        entry = subscripts(self.path)
        position = "" if self.position is None else f" at position {self.position}"
        return f"{f'entry {entry} ' if entry else ''}{printable(self.reason[:500])}{position}"


def describe_rejections(rejected: Mapping[Any, Rejection]) -> str:
    """Name the rejected clients with their reasons, on one line."""
    named = islice(rejected.items(), _CLIENTS_NAMED)
    parts = [f"client {quote(client)}: {why}" for client, why in named]
    if len(rejected) > len(parts):
        parts.append(f"and {len(rejected) - len(parts)} more")
    return "; ".join(parts)


@dataclass(frozen=True, eq=False)
class Result(Generic[Value]):
    """The outcome of :func:`robustcore.aggregate`. Clients go by their ids or positions."""

    #: The aggregate, in one update's structure, dtypes and framework.
    value: Value = field(repr=False)
    #: The clients that the rule kept, best first; ``None`` if it picks none.
    selected: list[Any] | None
    #: Each accepted client's score, lower being better; ``None`` if the rule has none.
    scores: dict[Any, float] | None = field(repr=False)
    #: Why each unusable update was so.
    rejected: dict[Any, Rejection]
    #: The updates that the rule ran on, or their groups after bucketing.
    n: int
    #: The ``f`` that it ran with; ``None`` if it takes none.
    f: int | None
    #: Whether an iterative rule met its stopping test.
    converged: bool | None
    #: The steps that an iterative rule took.
    iterations: int | None
    #: The dotted paths of the entries that were statistics, and so stayed out of distances.
    statistics: tuple[str, ...] = field(default=(), repr=False)
    #: Those of the entries that were constants, and so passed through.
    constants: tuple[str, ...] = field(default=(), repr=False)
    #: In words, how the result is less than it may seem: nothing was trimmed, say.
    caveat: str | None = field(default=None, repr=False)
    #: The rule and the steps that made it.
    rule: "Rule | None" = field(default=None, repr=False)
    pre: "tuple[Step, ...]" = field(default=(), repr=False)
    _shares: tuple[Sequence[Any], Any] | None = field(default=None, repr=False)
    #: If asked for, each client's norm and its cosine with the value, both about the origin.
    _alignments: dict[Any, tuple[float, float]] = field(default_factory=dict, repr=False)

    @property
    def shares(self) -> dict[Any, float] | None:
        """Each accepted client's coefficient in the value; ``None`` if it varies by coordinate."""
        if self._shares is None:
            return None
        each = zip(self._shares[0], self._shares[1].tolist(), strict=True)
        return {client: share for client, share in each if client not in self.rejected}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the value, as strict JSON holds it.

        Returns
        -------
        dict
            ``rule`` and each of ``pre`` have a ``name`` and ``parameters``, less any update that
            the rule holds. Clients' ids are text, a rejection has its ``kind`` and ``reason``, and
            a number that is not finite is ``None``.
        """
        selected, scores, shares = self.selected, self.scores, self.shares
        names = as_text([*(selected or ()), *(scores or ()), *(shares or ()), *self.rejected])
        summary = {
            "rule": self.rule and self.rule._summary(),
            "pre": [step._summary() for step in self.pre],
            "n": self.n,
            "f": self.f,
            "selected": selected and [names[client] for client in selected],
            "scores": scores and {names[client]: score for client, score in scores.items()},
            "shares": shares and {names[client]: share for client, share in shares.items()},
            "rejected": {
                names[client]: {"kind": why.kind, "reason": str(why)}
                for client, why in self.rejected.items()
            },
            "converged": self.converged,
            "iterations": self.iterations,
            "statistics": self.statistics,
            "constants": self.constants,
            "caveat": self.caveat,
        }
        return {name: as_json(value) for name, value in summary.items()}


class TooManyFaultsError(ValueError):
    """The usable updates cannot carry the rule. ``rejected`` says why the others were not."""

    def __init__(self, reason: str, rejected: Mapping[Any, Rejection] | None = None) -> None:
        self.rejected = dict(rejected or {})
        super().__init__(f"{reason} ({describe_rejections(rejected)})" if rejected else reason)


class RejectedUpdateWarning(UserWarning):
    """A short call left some updates out. :func:`robustcore.aggregate` reports them instead."""


class ConvergenceWarning(UserWarning):
    """A short call's iteration stopped before it converged."""
