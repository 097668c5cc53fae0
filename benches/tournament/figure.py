"""The README's picture: each defence's accuracy with no attack, and under its worst."""

from . import results

DEFAULT = "Tempered mean"
TITLES = {"sites": "Unequal sites send weights", "gradients": "Workers send gradients"}
LABELS = {DEFAULT: "The default: tempered mean"}
LABELS |= {name: f"{name} (trusted data)" for name in ("FLTrust", "FLTrust, trimmed")}


def draw(done, data_set, path):
    from matplotlib.figure import Figure

    by_setting = {setting: results.standings(done, data_set, setting) for setting in TITLES}
    order = list(by_setting["sites"])
    chart = Figure(figsize=(9, 4.4), layout="constrained")
    for axes, (setting, rows) in zip(
        chart.subplots(1, 2, sharey=True), by_setting.items(), strict=True
    ):
        colours = ["#0b3c6b" if name == DEFAULT else "#a9cbe8" for name in order]
        bars = axes.barh(order, [rows[name].worst for name in order], 0.72, color=colours)
        for bar, name in zip(bars, order, strict=True):
            is_inside = bar.get_width() > 15
            axes.annotate(
                f"{bar.get_width():.0f}",
                (bar.get_width(), name),
                (-4 if is_inside else 4, -0.5),
                textcoords="offset points",
                ha="right" if is_inside else "left",
                va="center",
                color="white" if name == DEFAULT else "black",
            )
        unattacked = [rows[name].unattacked for name in order]
        axes.plot(unattacked, order, "o", color="#555555", markersize=5)
        axes.set(xlim=(0, 90), ylim=(len(order) - 0.4, -0.6), title=TITLES[setting])
        axes.set_yticks(order, [LABELS.get(name, name) for name in order])
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    chart.axes[0].get_yticklabels()[order.index(DEFAULT)].set_weight("bold")
    chart.suptitle("Accuracy on Fashion-MNIST when 4 of 20 clients attack", weight="bold")
    chart.supxlabel(
        "Test accuracy in %. Bars: under each defence's worst untargeted attack. Dots: no attack.",
        size=10,
    )
    chart.savefig(path, dpi=110)
