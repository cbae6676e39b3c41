"""Draws the chart of all-reduce on one host."""

import statistics
from pathlib import Path

from benchmarks.harness import Results

_COLOURS = {"tf_crossdev": "#0b6e4f", "stock": "#c8553d", "MPICH": "#7d8ca3", "Gloo": "#c3cad6"}


def draw(results: Results, path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tf_crossdev"})
    from matplotlib import pyplot

    cases = ["4 MiB", "64 MiB", "ResNet-50"]
    figure, panels = pyplot.subplots(
        1, len(cases), figsize=(9, 2.2), sharey=True, layout="constrained"
    )
    for panel, case in zip(panels, cases, strict=True):
        times = [1e3 * statistics.median(results[peer][case]) for peer in _COLOURS]
        bars = panel.barh(list(_COLOURS), times, color=list(_COLOURS.values()))
        panel.bar_label(
            bars, [f"{time:.3g}" if time < 1000 else f"{time:.0f}" for time in times], padding=3
        )
        panel.set(title=case, xticks=[], xlim=(0, 1.2 * max(times)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("All-reduce between 2 workers of one host, milliseconds (less is better)")
    figure.savefig(path, metadata={"Date": None})
