"""Results as plain text."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from robustcore._text import printable
from robustcore.evaluation._defence import Outcome
from robustcore.evaluation._findings import ByAttack, ByCount, ByRun
from robustcore.evaluation._wording import UNIT, error_text, heading, tuning

_CLIENTS_SHOWN = 5
_PROSE_WIDTH = 88
_INF = "inf: the error grows without bound."


def text_of(found: ByAttack | ByCount | ByRun) -> str:
    if isinstance(found, ByRun):
        return _by_run(found)
    return _by_attack(found) if isinstance(found, ByAttack) else _by_count(found)


def _by_attack(found: ByAttack) -> str:
    attacks = ["no attack", *list(next(iter(found.outcomes.values())))[1:]]
    return _join(
        f"{len(found.clients)} honest clients and {found.f} hostile, d = {found.d:,}. Errors are "
        f"the {UNIT} (1 spread = {found.spread:.3g}), at the most harmful strength found. {_INF} "
        "*: the rule selected an attacker.",
        _grid(
            ["rule", *(heading(attack, 8) for attack in attacks)],
            ([rule, *map(_starred, by.values())] for rule, by in found.outcomes.items()),
        ),
        _grid(
            ["rule", "worst\nerror", "under", "selected an\nattacker in", "time"],
            (_summary(found, rule) for rule in found.outcomes),
            left=(0, 2),
        ),
        *_left_out(found),
        *_skipped(found.skipped),
    )


def _by_count(found: ByCount) -> str:
    counts = next(iter(found.outcomes.values()))
    return _join(
        f"{len(found.clients)} honest clients, by the number and share of attackers. Errors are "
        f"the {UNIT}, under the most harmful attack found. {_INF} {tuning(found.retuned)}",
        _grid(
            ["rule", *(f"{count}\n{found.share(count):.0%}" for count in counts)],
            ([rule, *map(error_text, found.worst(rule).values())] for rule in found.outcomes),
        ),
        *_skipped(found.skipped),
    )


def _by_run(found: ByRun) -> str:
    by_attack = next(iter(found.runs.values()))
    seeds = len(next(iter(by_attack.values())))

    def cell(defence: str, attack: str, measure: str | None = None) -> str:
        score = found.score(defence, attack, measure)
        is_lost = any(run.diverged_in for run in found.runs[defence][attack])
        return ("!" if is_lost else "") + (f"{score:#.3g}" if math.isfinite(score) else "lost")

    def grid(measure: str) -> Table:
        return _grid(
            [printable(measure), *(heading(defence, 12) for defence in found.runs)],
            ([name, *(cell(each, name, measure) for each in found.runs)] for name in by_attack),
        )

    worst = {defence: found.worst(defence) for defence in found.runs}
    return _join(
        f"After {found.rounds} rounds with {found.f} hostile, as the mean over {seeds} "
        f"seed{'s' * (seeds > 1)}. !: a run diverged.",
        *map(grid, found.measures),
        _grid(
            ["defence", f"worst {printable(found.measures[0])}", "under"],
            ([defence, cell(defence, attack), attack] for defence, attack in worst.items()),
            left=(0, 2),
        ),
    )


def _starred(outcome: Outcome) -> str:
    return ("*" if outcome.attackers_selected else "") + error_text(outcome)


def _summary(found: ByAttack, rule: str) -> list[str]:
    by_attack = found.outcomes[rule]
    worst = found.worst(rule)
    selected = found.attackers_selected(rule)
    return [
        rule,
        error_text(worst),
        next(attack for attack, outcome in by_attack.items() if outcome is worst),
        "-" if selected is None else f"{selected:.0%} of attacks",
        f"{found.seconds(rule) * 1e3:,.2f} ms",
    ]


def _left_out(found: ByAttack) -> list[str | Table]:
    shares = {rule: by for rule in found.outcomes if (by := found.left_out(rule)) is not None}
    totals = {client: sum(by[client] for by in shares.values()) for client in found.clients}
    dropped = sorted(filter(totals.__getitem__, totals), key=lambda client: -totals[client])
    if not dropped:
        return []
    shown = dropped[:_CLIENTS_SHOWN]
    rounds = len(next(iter(found.outcomes.values())))
    return [
        f"The {len(shown)} of {len(totals)} honest clients left out most often, as a share of the "
        f"{rounds} rounds above. They may hold the rarest data.",
        _grid(
            ["client", *(printable(rule) for rule in shares)],
            ([str(client), *(f"{by[client]:.0%}" for by in shares.values())] for client in shown),
        ),
    ]


def _skipped(reasons: Mapping[str, str]) -> list[str]:
    return [f"Skipped {rule}: {reason}." for rule, reason in reasons.items()]


def _grid(
    headers: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)
) -> Table:
    # Text, unlike str, is never read as markup.
    table = Table(box=None, pad_edge=False)
    for column, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if column in left else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _join(*parts: str | Table) -> str:
    return "\n\n".join(
        textwrap.fill(part, _PROSE_WIDTH) if isinstance(part, str) else _render(part)
        for part in parts
    )


def _render(table: Table) -> str:
    text = io.StringIO()
    # So wide that no figure is ever cut short to fit.
    Console(file=text, width=1 << 20, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
