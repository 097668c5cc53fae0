"""What a checker is asked about: a rule and its steps, each given as a value or by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self, TypeAlias

from robustcore._text import quote
from robustcore._weights import Weights, by_position, frozen_weights
from robustcore.conditions._numbers import choice
from robustcore.rules import RULES, STEPS, FLTrust, Mean, Rule, Step
from robustcore.rules._base import Stage
from robustcore.rules._chain import Chain

RuleLike: TypeAlias = str | Rule | Step | Sequence[str | Rule | Step]
Steps: TypeAlias = Iterable[str | Step]

# A name says nothing of these settings, and no condition depends on them. `f` is set later.
_STAND_INS = {"f": 0, "radius": 1.0, "trusted": 0, "reference": 0.0}


@dataclass(frozen=True)
class Defence:
    """Steps that end in a rule, or one step on its own."""

    given: tuple[str | Stage, ...]
    call_weights: Sequence[float] | None = None

    @classmethod
    def of(cls, rule: RuleLike, pre: Steps = (), weights: Weights = None) -> Self:
        if isinstance(pre, str) or not isinstance(pre, Iterable):
            raise TypeError(f'pre must be a list of steps such as ["nnm"], got {quote(pre)}')
        given = (*pre, *(rule if isinstance(rule, list | tuple) and rule else [rule]))
        *steps, last = map(_as_value, given)
        is_counted_step = not steps and last._profile.condition is not None
        ends_well = isinstance(last, Rule) or is_counted_step
        if not ends_well or not all(isinstance(step, Step) for step in steps):
            raise ValueError(f"rule must be a rule, or steps that end in one; got {quote(given)}")
        return cls(given, by_position(frozen_weights(weights), None))

    @property
    def stages(self) -> list[Stage]:
        return [_as_value(each) for each in self.given]

    @property
    def chain(self) -> Chain:
        """A lone step ends in the mean, which asks nothing more of a round."""
        last = self.stages[-1]
        steps = tuple(stage for stage in self.stages if isinstance(stage, Step))
        return Chain(last if isinstance(last, Rule) else Mean(), steps)

    @property
    def label(self) -> str:
        return "+".join(stage.name for stage in self.stages)

    @property
    def built_in_name(self) -> str | None:
        """What a theorem is looked up by. A rule in Python has none, whatever it is called."""
        return self.stages[-1].name if self.chain.rule._is_built_in else None

    @property
    def weights(self) -> Sequence[float] | None:
        return self.call_weights or by_position(frozen_weights(self.chain.rule._own_weights), None)

    @property
    def is_weighted(self) -> bool:
        return len(set(self.weights or ())) > 1

    @property
    def is_bounded_by_reference(self) -> bool:
        """A trim pulls FLTrust's result into the clients' range, however far off that is."""
        rule = self.chain.rule
        return self.built_in_name == "fltrust" and isinstance(rule, FLTrust) and not rule.trim

    def after(self, step: str | Step) -> Self:
        return replace(self, given=(step, *self.given))

    def with_f(self, f: int, *, names_only: bool = False) -> Self:
        """Set for `f` faults. Raises `ValueError` for an `f` that a stage never takes."""
        given = tuple(
            _as_value(each)._with_f(f) if isinstance(each, str) or not names_only else each
            for each in self.given
        )
        return replace(self, given=given)

    def settings(self, n: int) -> list[int | None]:
        """The faults that each stage is set for; None for a name, or a stage that takes no f."""
        each_stage = zip(self.given, self.chain.faults(n), strict=False)
        return [None if isinstance(each, str) else f for each, f in each_stage]

    def own_f(self, n: int) -> int | None:
        """The faults that every stage with a setting is ready for."""
        return min((f for f in self.settings(n) if f is not None), default=None)

    def refusal(self, n: int, f: int, *, names_only: bool = False) -> str | None:
        """Why the core would refuse `n` clients once this is set for `f`, if it would."""
        try:
            return self.with_f(f, names_only=names_only).chain.refusal(n, self.call_weights)
        except ValueError as error:
            return str(error)


def _as_value(stage: object) -> Stage:
    if isinstance(stage, Stage):
        return stage
    if not isinstance(stage, str):
        raise TypeError(f"rule must be a name or a value such as rules.Krum(f=2), got {stage!r}")
    if stage == "bucketing":
        raise ValueError("a rule's count after bucketing depends on its size: give that too")
    kinds: dict[str, type] = {**RULES, **STEPS}
    kind = kinds[choice("rule", stage, sorted(kinds))]
    settings = {each.name for each in fields(kind)} & _STAND_INS.keys()
    value: Stage = kind(**{name: _STAND_INS[name] for name in settings})
    return value
