"""What every checker returns, and its forms for a terminal, a notebook and JSON."""

import html
import json
import operator
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any, Literal, Self, TypeAlias

from robustcore._text import as_json
from robustcore.conditions._numbers import show, to_float

Relation: TypeAlias = Literal["<", "<=", "=="]
# A quantity is a number, a short label, or None when it could not be computed.
Value: TypeAlias = Any

_COMPARE = {"<": operator.lt, "<=": operator.le, "==": operator.eq}
_STATUS = {True: "holds", False: "broken", None: "unknown"}
_VERDICT = {
    True: "the conditions checked hold",
    False: "a condition is broken",
    None: "undecided",
}
_WIDTH = 88


@dataclass(frozen=True)
class Inequality:
    """A numerical condition, `left relation right`. A side is None when it is not known.

    `slack` is `right - left`: the room to spare or, when negative, the size of the miss. For
    an equality it is minus the difference. `missing` names the arguments that would decide it.
    """

    name: str
    statement: str
    left: float | None
    relation: Relation
    right: float | None
    slack: float | None
    holds: bool | None
    missing: tuple[str, ...] = ()

    @property
    def detail(self) -> str:
        """Both sides and the slack, in words."""
        left, right = ("?" if side is None else show(side) for side in (self.left, self.right))
        sides = f"{left} {self.relation} {right}"
        if self.slack is None:
            reason = f"needs {', '.join(self.missing)}" if self.missing else "undefined here"
        elif self.holds:
            reason = f"slack {show(self.slack)}"
        else:
            reason = f"misses by {show(-self.slack)}" if self.slack else "the sides are equal"
        return f"{sides} ({reason})"


@dataclass(frozen=True)
class Fact:
    """A condition that the caller declares rather than measures, such as IID data."""

    name: str
    statement: str
    holds: bool | None
    detail: str


@dataclass(frozen=True)
class Remedy:
    """Advice on a broken condition. `{inputs}` stands for whatever the rule is given."""

    template: str
    inputs: str = "clients"

    def __str__(self) -> str:
        return self.template.format(inputs=self.inputs)


def compare(
    name: str,
    statement: str,
    left: Fraction | int | None,
    relation: Relation,
    right: Fraction | int | None,
    missing: tuple[str, ...] = (),
) -> Inequality:
    """Judge an inequality on its exact sides, and keep them as plain numbers."""
    if left is None or right is None:
        return Inequality(
            name, statement, _plain(left), relation, _plain(right), None, None, missing
        )
    slack = -abs(right - left) if relation == "==" else right - left
    holds = _COMPARE[relation](left, right)
    return Inequality(name, statement, _plain(left), relation, _plain(right), _plain(slack), holds)


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of a check. Print it, show it in a notebook, or call `to_json`.

    Attributes
    ----------
    title : str
        What was checked.
    guarantee : str or None
        From `deployment`: which result applies, or that none does.
    values : mapping
        The named quantities; None for one that could not be computed.
    inequalities, facts : tuple
        The numerical conditions, with their slack, and the declared ones.
    remedies, assumptions, notes : tuple of str
        What would mend a broken condition, what no number can establish, and what the result says.
    """

    title: str
    values: Mapping[str, Value]
    inequalities: tuple[Inequality, ...]
    facts: tuple[Fact, ...]
    _remedies: tuple[Remedy | str, ...]
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    guarantee: str | None = None

    @classmethod
    def _build(
        cls,
        title: str,
        *parts: "Report",
        values: Mapping[str, Value],
        inequalities: Iterable[Inequality] = (),
        facts: Iterable[Fact] = (),
        remedies: Iterable[Remedy | str] = (),
        assumptions: Iterable[str] = (),
        notes: Iterable[str] = (),
    ) -> Self:
        """A report of everything in `parts` and then of the rest, with no line repeated."""

        def gather(field: str, own: Iterable[Any]) -> tuple[Any, ...]:
            inherited = [item for part in parts for item in getattr(part, field)]
            return tuple(dict.fromkeys([*inherited, *own]))

        merged = {name: value for part in parts for name, value in part.values.items()}
        return cls(
            title,
            merged | {name: _plain(value) for name, value in values.items()},
            gather("inequalities", inequalities),
            gather("facts", facts),
            gather("_remedies", remedies),
            gather("assumptions", assumptions),
            gather("notes", notes),
        )

    def _over(self, inputs: str) -> Self:
        """The same report, with advice for a rule that is given these inputs."""
        worded = (replace(r, inputs=inputs) if isinstance(r, Remedy) else r for r in self._remedies)
        return replace(self, _remedies=tuple(worded))

    @property
    def remedies(self) -> tuple[str, ...]:
        """What would mend the broken conditions."""
        return tuple(map(str, self._remedies))

    @property
    def conditions(self) -> tuple[Inequality | Fact, ...]:
        """The inequalities, then the facts."""
        return (*self.inequalities, *self.facts)

    @property
    def met(self) -> tuple[str, ...]:
        """The names of the conditions that hold."""
        return self._names(True)

    @property
    def broken(self) -> tuple[str, ...]:
        """The names of the conditions that do not hold."""
        return self._names(False)

    @property
    def unknown(self) -> tuple[str, ...]:
        """The names of the conditions that could not be decided."""
        return self._names(None)

    @property
    def holds(self) -> bool | None:
        """False if a condition is broken; else None if one is undecided; else True.

        This speaks of what was given, and says nothing of `assumptions`.
        """
        if self.broken:
            return False
        return True if self.met and not self.unknown else None

    def __bool__(self) -> bool:
        """True only when `holds` is, so that `if report:` cannot pass a failed check."""
        return self.holds is True

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON's types. JSON has no infinity, so an overflow becomes None."""
        return {
            "title": self.title,
            "holds": self.holds,
            "met": list(self.met),
            "broken": list(self.broken),
            "unknown": list(self.unknown),
            **{k: as_json(v) for k, v in asdict(self).items() if k != "_remedies"},
            "remedies": list(self.remedies),
        }

    def to_json(self, *, indent: int | None = 2) -> str:
        """`to_dict` as strict JSON."""
        return json.dumps(self.to_dict(), indent=indent, allow_nan=False)

    def __repr__(self) -> str:
        lines = [_wrap(self._headline(), "")]
        if self.guarantee:
            lines += ["", _wrap(self.guarantee, "")]
        if self.conditions:
            lines += ["", "Conditions"]
        for condition in self.conditions:
            label = f"  {_STATUS[condition.holds]:<9}"
            lines.append(_wrap(f"{condition.name}: {condition.statement}", label))
            lines.append(_wrap(condition.detail, " " * len(label)))
        if values := self._shown_values():
            width = max(map(len, values))
            lines += ["", "Values"]
            lines += [_wrap(text, f"  {name:<{width}}  ") for name, text in values.items()]
        for heading, items in self._sections().items():
            lines += ["", heading, *(_wrap(item, "  - ") for item in items)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        conditions = [(_STATUS[c.holds], c.name, c.statement, c.detail) for c in self.conditions]
        blocks = [
            f"<p>{_tag('strong', self._headline())}</p>",
            _tag("p", self.guarantee) if self.guarantee else "",
            _table(("Status", "Condition", "Statement", "Found"), conditions),
            _table(("Quantity", "Value"), list(self._shown_values().items())),
        ]
        for heading, items in self._sections().items():
            bullets = "".join(_tag("li", item) for item in items)
            blocks.append(f"<p>{_tag('strong', heading)}</p><ul>{bullets}</ul>")
        return f"<div>{''.join(blocks)}</div>"

    def _names(self, holds: bool | None) -> tuple[str, ...]:
        return tuple(condition.name for condition in self.conditions if condition.holds is holds)

    def _headline(self) -> str:
        return f"{self.title}: {_VERDICT[self.holds]}" if self.conditions else self.title

    def _shown_values(self) -> dict[str, str]:
        return {
            name: show(value) if isinstance(value, float) else str(value)
            for name, value in self.values.items()
            if value is not None
        }

    def _sections(self) -> dict[str, tuple[str, ...]]:
        sections = {
            "To mend": self.remedies,
            "Assumed, not checked": self.assumptions,
            "Notes": self.notes,
        }
        return {heading: items for heading, items in sections.items() if items}


def _plain(value: Value) -> Value:
    return to_float(value) if isinstance(value, Fraction) else value


def _wrap(text: str, label: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_on_hyphens=False,
    )


def _tag(name: str, text: str) -> str:
    # Notebooks align table cells to the right unless told otherwise.
    return f'<{name} style="text-align: left">{html.escape(text)}</{name}>'


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    body = "".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in rows)
    head = "".join(_tag("th", cell) for cell in header)
    return f"<table><tr>{head}</tr>{body}</table>" if body else ""
