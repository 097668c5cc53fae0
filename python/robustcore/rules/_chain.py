"""A rule with the steps before it. Whatever is asked of one, the core answers."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from robustcore import _core
from robustcore._text import quote
from robustcore.rules._base import Rule, Spec, Stage, Step
from robustcore.rules._steps import Bucketing


class Request(NamedTuple):
    """A round as the core takes it. Clients go by position, and no rule means all distances."""

    clients: int
    rule: Spec | None = None
    steps: Sequence[Spec] = ()
    missing: Sequence[int] = ()
    invalid: Sequence[int] = ()
    policy: str = "reject"
    #: The rows, after the clients', of the origin and of the rule's own points.
    origin: int | None = None
    points: Sequence[int] = ()
    weights: Sequence[float] | None = None
    skip_scores: bool = False
    aligns: bool = False


@dataclass(frozen=True)
class Chain:
    rule: Rule
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, rule: Rule, pre: Iterable[Step] = ()) -> Chain:
        """From a caller's ``rule`` and ``pre``, whose types are checked."""
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be a rule value such as rules.Krum(f=2), got {quote(rule)}")
        steps = tuple(pre) if isinstance(pre, Iterable) else None
        if steps is None or not all(isinstance(step, Step) for step in steps):
            raise TypeError(
                f"pre must be a list of steps such as [rules.NNM(f=2)], got {quote(pre)}"
            )
        return cls(rule, steps)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.steps, self.rule)

    @property
    def uses_origin(self) -> bool:
        """Whether it may measure from the origin, as any rule in Python may."""
        return any(stage._profile.uses_origin for stage in self.stages)

    @property
    def takes_weights(self) -> bool:
        """Whether it may be given the clients' weights, having none of its own."""
        return self.rule._profile.takes_weights and self.rule._own_weights is None

    def request(self, ids: Sequence[Any], needs_weights: bool = False, **fields: Any) -> Request:
        specs = [step._spec(ids) for step in self.steps]
        return Request(len(ids), self.rule._spec(ids, needs_weights), specs, **fields)

    def check(self, ids: Sequence[Any], invalid: str = "reject") -> None:
        """Raise for the caller's own mistakes in a round with these clients."""
        _core.check(self.request(ids, policy=invalid))

    def refusal(
        self, clients: int | Sequence[Any], weights: Sequence[float] | None = None
    ) -> str | None:
        """Why the core would refuse these clients, or so many that include any that it names."""
        try:
            if isinstance(clients, int):
                specs = [step._spec(None) for step in self.steps]
                _core.check(Request(clients, self.rule._spec(None), specs, weights=weights))
            else:
                _core.check(self.request(clients, weights=weights))
        except ValueError as error:
            return str(error)
        return None

    def rows(self, n: int) -> list[int]:
        """How many rows each stage gets from ``n`` clients."""
        counts = [n]
        for step in self.steps:
            counts.append(_core.rows_after(step._spec(None), counts[-1]))
        return counts

    def faults(self, n: int) -> list[int | None]:
        """What each stage is set for among ``n`` clients; ``None`` if it takes no such number."""
        return [stage._faults(rows) for stage, rows in zip(self.stages, self.rows(n), strict=True)]

    def inflated_counts(self, listed: int, usable: int, f: int | None = None) -> int:
        """The ``f`` to cap counts for: this one, the stages' largest, or the largest minority."""
        if f is None:
            f = max((f for f in self.faults(listed) if f is not None), default=usable)
        return min(f, (usable - 1) // 2)

    def for_round(self, number: int) -> Chain:
        """The same chain, with fresh buckets for this round of a run."""
        steps = (
            replace(step, seed=(step.seed + number) % 2**64)
            if isinstance(step, Bucketing)
            else step
            for step in self.steps
        )
        return Chain(self.rule, tuple(steps))

    def with_f(self, f: int, steps_too: bool = True) -> Chain:
        """The same chain, with each stage that takes an ``f`` set for this one."""
        steps = tuple(step._with_f(f) for step in self.steps) if steps_too else self.steps
        return Chain(self.rule._with_f(f), steps)

    def largest_f(self, n: int, steps_too: bool = True) -> int | None:
        """The largest ``f`` up to ``n`` with which the core accepts ``n`` clients, if any."""

        def is_refused(f: int) -> bool:
            try:
                return self.with_f(f, steps_too).refusal(n) is not None
            except ValueError:  # A limit on f itself.
                return True

        first_refused = bisect_left(range(n + 1), True, key=is_refused)
        return first_refused - 1 if first_refused else None
