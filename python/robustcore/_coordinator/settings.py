"""What a run was told at its start, and the defence that it has when told only ``f``."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from robustcore._stepping import check_optimizer
from robustcore._text import quote
from robustcore.optimizers import Optimizer
from robustcore.rules import Rule, Step, TemperedMean
from robustcore.rules._chain import Chain

Sends: TypeAlias = Literal["weights", "deltas", "gradients"]


@dataclass(frozen=True)
class Settings:
    f: int | None
    #: ``None`` stands for the recommended rule.
    rule: Rule | None
    #: Kept as a tuple. ``None`` is taken for no steps.
    pre: Iterable[Step] | None
    sends: Sends
    optimizer: Optimizer | None

    def __post_init__(self) -> None:
        if self.f is None and self.rule is None:
            raise TypeError("pass f, the number of clients that may be hostile, or a rule")
        if self.f is not None:
            if isinstance(self.f, bool) or not hasattr(self.f, "__index__"):
                raise TypeError(f"f must be a whole number, got {quote(self.f)}")
            object.__setattr__(self, "f", operator.index(self.f))
            if self.f < 0:
                raise ValueError(f"f must not be negative, got {self.f}")
        if self.sends not in get_args(Sends):
            raise ValueError(f"sends must be one of {get_args(Sends)}, got {quote(self.sends)}")
        check_optimizer(self.optimizer)
        object.__setattr__(self, "pre", self.chain().steps)

    @property
    def sends_changes(self) -> bool:
        return self.sends != "weights"

    def chain(self, rule: Rule | None = None, pre: Iterable[Step] | None = None) -> Chain:
        """The run's rule and steps, unless these take their place."""
        rule, pre = self.rule if rule is None else rule, self.pre if pre is None else pre
        # Chosen in training, for weights and for gradients alike: see docs/evaluation.md.
        rule = TemperedMean(self.f or 0) if rule is None else rule
        return Chain.of(rule, () if pre is None else pre)
