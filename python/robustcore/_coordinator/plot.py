"""A history as a figure: a panel for each measure, with clients down and rounds across."""

import math
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from robustcore._figures import literal_text, new_figure
from robustcore._text import printable, quote

_TITLES = {
    "norm": "Norm of the update, over the round's median",
    "cosine": "Cosine with the aggregate",
    "share": "Share of the aggregate",
}
_COLOURS = {"norm": "PuOr_r", "cosine": "RdBu", "share": "Greens"}
_NO_VALUE = "#c8c8c8"
_CLIENTS_NAMED, _ID_CHARACTERS_SHOWN = 40, 24


@literal_text
def clients_by_rounds(rows: list[dict[str, Any]], measures: list[Any]) -> Figure:
    if not measures or not set(measures) <= set(_TITLES):
        raise ValueError(f"measures must be some of {list(_TITLES)}, got {quote(measures)}")
    if not rows:
        raise ValueError("no round has finished, so there is nothing to plot")
    # Of two ids with one stem, the shorter has the lower number: site-2, then site-10.
    clients = sorted(
        {row["client"] for row in rows}, key=lambda c: (c.rstrip("0123456789"), len(c), c)
    )
    line_of = {client: line for line, client in enumerate(clients)}
    lines = np.array([line_of[row["client"]] for row in rows])
    rounds = np.array([row["round"] for row in rows])
    first, last = rounds.min(), rounds.max()
    is_rejected = np.array([row["kind"] not in (None, "missing") for row in rows])
    shown = [m for m in measures if any(row[m] is not None for row in rows)] or measures[:1]

    named = range(0, len(clients), math.ceil(len(clients) / _CLIENTS_NAMED))
    figure = new_figure(9, len(shown) * (0.9 + 0.17 * max(6, len(named))) + 0.5)
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for axes, measure in zip(panels, shown, strict=True):
        grid = np.full((len(clients), last - first + 1), np.nan)
        grid[lines, rounds - first] = np.array([row[measure] for row in rows], np.float64)
        grid, scale = _scaled(grid, measure)
        extent = first - 0.5, last + 0.5, len(clients) - 0.5, -0.5
        image = axes.imshow(
            grid, _COLOURS[measure], scale, aspect="auto", interpolation="nearest", extent=extent
        )
        size = min(30, (400 / max(grid.shape)) ** 2)
        axes.scatter(rounds[is_rejected], lines[is_rejected], size, "black", marker="x", lw=1)
        axes.set_facecolor(_NO_VALUE)
        axes.set_title(_TITLES[measure], loc="left", fontsize=10)
        axes.set_yticks(named, [_label(clients[line]) for line in named], fontsize=8)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        extend = "both" if measure == "norm" else "neither"
        figure.colorbar(image, ax=axes, pad=0.01, extend=extend, format="{x:g}")
    panels[-1].set_xlabel("Round (grey: no value; cross: rejected)")
    return figure


def _scaled(grid: Any, measure: str) -> tuple[Any, Normalize]:
    if measure == "cosine":
        return grid, Normalize(-1, 1)
    if measure == "share":
        return grid, Normalize(0, np.nanmax(grid, initial=0) or 1)
    # Norms shrink as training goes on, and one attacker's may be of any size.
    finite = (norms[np.isfinite(norms)] for norms in grid.T)
    medians = np.array([np.median(norms) if norms.size else 0 for norms in finite])
    with np.errstate(over="ignore"):
        ratios = grid / np.where(medians > 0, medians, 1)
    return ratios.clip(0.09, 11), LogNorm(0.1, 10)


def _label(client: str) -> str:
    text = printable(client)
    return text if len(text) <= _ID_CHARACTERS_SHOWN else f"{text[: _ID_CHARACTERS_SHOWN - 3]}..."
