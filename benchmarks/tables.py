"""Prints results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.harness import Results


def ratios(results: Results, above: Sequence[str], below: str) -> dict[str, list[float]]:
    """Pass by pass, the least figure of the peers `above`, over that of the peer `below`."""
    return {
        case: list(np.min([results[name][case] for name in above], 0) / figures)
        for case, figures in results[below].items()
        if all(case in results[name] for name in above)
    }


def best(results: Results, peers: Iterable[str]) -> dict[str, list[float]]:
    """For each case, the figures of the peer whose median is the greatest."""
    found: dict[str, list[list[float]]] = {}
    for case, figures in (pair for name in peers for pair in results[name].items()):
        found.setdefault(case, []).append(figures)
    return {case: max(options, key=statistics.median) for case, options in found.items()}


def show(title: str, results: Results, scale: float = 1.0, derived: Results | None = None) -> None:
    """Medians over the passes, each with half its interquartile range. `derived` is not scaled."""
    cases = list(dict.fromkeys(case for figures in results.values() for case in figures))
    rows = [[title, *cases]]
    for part, factor in ((results, scale), (derived or {}, 1.0)):
        for name, figures in part.items():
            rows.append([name, *(_cell(figures.get(case, []), factor) for case in cases)])
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    print("", header, "|---" * len(rows[0]) + "|", *body, sep="\n", flush=True)


def _cell(figures: list[float], scale: float) -> str:
    if not figures:
        return ""
    median = statistics.median(figures)
    text = f"{median * scale:,.0f}" if median * scale >= 100 else f"{median * scale:.3g}"
    if len(figures) == 1 or not median:
        return text
    low, high = np.percentile(figures, [25, 75])
    return f"{text} ±{(high - low) / 2 / abs(median):.0%}"
