"""Results as figures. They are made without pyplot, so they need no display and leak nothing."""

from __future__ import annotations

import math
import os
import textwrap

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from robustcore._figures import literal_text, new_figure
from robustcore._text import printable
from robustcore.evaluation._findings import ByAttack, ByCount, ByRun
from robustcore.evaluation._lineup import NO_ATTACK
from robustcore.evaluation._wording import UNIT, error_text, heading, tuning

_BLUE, _RED, _GREY = "#1f5fa8", "#b2182b", "#666666"
_BROKEN = "#3b0d17"
_PANELS_ACROSS = 4
_LOWEST_ERROR = 0.01


def figure_of(found: ByAttack | ByCount | ByRun, path: str | os.PathLike[str] | None) -> Figure:
    if isinstance(found, ByRun):
        figure = _learning_curves(found)
    else:
        figure = _rules_by_attacks(found) if isinstance(found, ByAttack) else _error_by_share(found)
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def _plain_numbers() -> ticker.Formatter:
    return ticker.StrMethodFormatter("{x:g}")


def _rule_title(rule: str, width: int) -> str:
    return textwrap.fill(printable(rule).replace("+", " + ").replace("(", " ("), width)


@literal_text
def _rules_by_attacks(found: ByAttack) -> Figure:
    attacks = list(next(iter(found.outcomes.values())))
    headings = ["no attack", *(heading(attack, 11) for attack in attacks[1:]), "worst"]
    cells = [[*by.values(), found.worst(rule)] for rule, by in found.outcomes.items()]
    harm = np.array([[outcome.harm for outcome in row] for row in cells])
    titles = [_rule_title(rule, 30) for rule in found.outcomes]
    row_height = max(0.48, 0.2 * max(title.count("\n") + 1 for title in titles))
    size = max(8.5, 3.4 + 0.85 * len(headings)), 2.2 + row_height * max(len(cells), 2)
    figure = new_figure(*size)
    axes = figure.subplots()

    # One fixed scale, so that a colour means the same in every figure.
    norm = LogNorm(0.1, 10)
    colours = matplotlib.colormaps["YlOrRd"].with_extremes(bad=_BROKEN)
    shades = np.ma.masked_where(np.isinf(harm), harm.clip(0.1, 10))
    mesh = axes.pcolormesh(shades, norm=norm, cmap=colours, edgecolors="white", linewidth=1.5)
    for (row, column), value in np.ndenumerate(harm):
        outcome = cells[row][column]
        axes.text(
            column + 0.5,
            row + 0.5,
            error_text(outcome, "∞") + ("*" if outcome.attackers_selected else ""),
            color="white" if value > 2 else "black",
            size=14 if outcome.unbounded else 10,
            weight="bold" if column == len(headings) - 1 else "normal",
            ha="center",
            va="center",
        )
    for edge in (1, len(headings) - 1):
        axes.axvline(edge, color="white", linewidth=7)
    axes.set_xticks(np.arange(len(headings)) + 0.5, headings, size=9.5)
    axes.set_yticks(np.arange(len(cells)) + 0.5, titles)
    axes.invert_yaxis()
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)

    bar = figure.colorbar(mesh, pad=0.02, ticks=[0.1, 0.3, 1, 3, 10], format=_plain_numbers())
    bar.minorticks_off()
    figure.suptitle(
        f"Error at each attack's most harmful strength: {len(found.clients)} honest clients, "
        f"{found.f} hostile",
        weight="bold",
    )
    figure.supxlabel(
        f"Error is the {UNIT}; lower is better.\n"
        "∞  the error grows without bound        *  the rule selected an attacker",
        size=9.5,
        color=_GREY,
    )
    return figure


@literal_text
def _error_by_share(found: ByCount) -> Figure:
    """A panel a rule: in one chart, the many that break at one half would hide each other."""
    rules = list(found.outcomes)
    down = math.ceil(len(rules) / _PANELS_ACROSS)
    across = math.ceil(len(rules) / down)
    figure = new_figure(max(10, 3 * across), 1.5 + 2.7 * down)
    curves = {
        rule: {found.share(count): worst.harm for count, worst in found.worst(rule).items()}
        for rule in rules
    }
    finite = [harm for curve in curves.values() for harm in curve.values() if harm < math.inf]
    visible = [harm for harm in finite if harm >= _LOWEST_ERROR]
    floor, ceiling = min([*visible, 0.5]) / 1.5, max([*finite, 1]) * 1.5

    for panel, rule in enumerate(rules):
        axes = figure.add_subplot(down, across, panel + 1)
        _draw_curves(axes, curves, rule, floor, ceiling)
        for count, worst in found.worst(rule).items():
            if worst.f is not None and worst.f < count and worst.harm < math.inf:
                point = found.share(count), max(worst.harm, floor)
                axes.plot(*point, "o", color=_BLUE, markerfacecolor="white", markersize=5, zorder=4)
        axes.set_title(_rule_title(rule, 28), size=11, weight="bold", pad=17)
        verdict, colour = _verdict(found, rule)
        axes.text(0.5, 1.03, verdict, color=colour, size=9, ha="center", transform=axes.transAxes)
        if panel % across == 0:
            axes.set_ylabel("error")
        if panel + across >= len(rules):
            axes.set_xlabel("hostile share of the round")

    figure.suptitle(
        f"Worst error found, as attackers join {len(found.clients)} honest clients", weight="bold"
    )
    figure.supxlabel(
        f"Error is the {UNIT}. {tuning(found.retuned)}\n"
        "○  more attackers than f, so no guarantee        ▲  unbounded        grey: other rules",
        size=9.5,
        color=_GREY,
    )
    return figure


def _verdict(found: ByCount, rule: str) -> tuple[str, str]:
    """Where a rule breaks, as closely as the counts that were tried can tell, and a colour."""
    most = found.breaks_at(rule)
    if most is None:
        return "no breakdown found", _GREY
    least = 1 + max((count for count in found.outcomes[rule] if count < most), default=0)
    if least >= most:
        return f"breaks at {found.share(most):.0%} ({most} hostile)", _RED
    shares = f"{found.share(least):.0%} to {found.share(most):.0%}"
    return f"breaks at {shares} ({least} to {most} hostile)", _RED


def _draw_curves(
    axes: Axes, curves: dict[str, dict[float, float]], rule: str, floor: float, ceiling: float
) -> None:
    """One rule's curve over the others', with unbounded errors on a shelf above the scale."""
    shelf = ceiling * (ceiling / floor) ** 0.08
    shares = np.array(list(curves[rule]))
    for other, curve in curves.items():
        harm = np.array(list(curve.values()))
        bounded = np.where(np.isinf(harm), np.nan, np.maximum(harm, floor))
        if other == rule:
            axes.plot(shares, bounded, "o-", color=_BLUE, markersize=4, zorder=3, clip_on=False)
            axes.plot(shares, np.clip(harm, floor, shelf), ":", color=_RED, linewidth=1)
            broken = shares[np.isinf(harm)]
        else:
            axes.plot(shares, bounded, color="#d4d4d4", linewidth=0.8, zorder=1)
    right = shares.max() + 0.025
    axes.plot(broken, np.full(len(broken), shelf), "^", color=_RED, markersize=6)
    if len(broken):
        axes.axvspan(broken[0], right, color=_RED, alpha=0.07, linewidth=0)

    axes.set(yscale="log", xlim=(-0.015, right), ylim=(floor, shelf * (ceiling / floor) ** 0.06))
    steps = (1, 3) if ceiling / floor < 1e3 else (1,)
    ticks = ticker.LogLocator(subs=steps, numticks=8).tick_values(floor, ceiling)
    shown = [tick for tick in ticks if 1.4 * floor <= tick <= ceiling]
    axes.set_yticks([floor, *shown, shelf], ["≈0", *(f"{tick:g}" for tick in shown), "∞"])
    axes.get_yticklabels()[-1].set(color=_RED, size=13)
    axes.minorticks_off()
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    axes.tick_params(axis="x", labelsize=9)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


@literal_text
def _learning_curves(found: ByRun) -> Figure:
    """A panel a defence, with its worst attack picked out from the others."""
    down = math.ceil(len(found.runs) / _PANELS_ACROSS)
    across = math.ceil(len(found.runs) / down)
    figure = new_figure(max(7, 3.2 * across), 1 + 3 * down)
    first = None
    for panel, (defence, by_attack) in enumerate(found.runs.items()):
        axes = figure.add_subplot(down, across, panel + 1, sharex=first, sharey=first)
        first = first or axes
        picked = {found.worst(defence): _RED, NO_ATTACK: _BLUE}
        for attack in by_attack:
            curve = found.curve(defence, attack)
            (line,) = axes.plot(list(curve), list(curve.values()), color="#c4c4c4", linewidth=0.8)
            if attack in picked:
                label = "no attack" if attack == NO_ATTACK else f"worst: {heading(attack, 28)}"
                line.set(color=picked[attack], linewidth=2, zorder=3, label=label)
        axes.set_title(_rule_title(defence, 28), size=11, weight="bold")
        axes.legend(fontsize=8, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        if panel % across == 0:
            axes.set_ylabel(printable(found.measures[0]))
        if panel + across >= len(found.runs):
            axes.set_xlabel("round")
    figure.suptitle(f"Training with {found.f} hostile; other attacks are grey", weight="bold")
    return figure
