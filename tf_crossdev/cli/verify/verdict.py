"""Turns the reports of the two runs into the result that `verify` prints."""

from typing import Any

_CAUSES = {
    "start": "the runs start from different values: an unseeded initializer, or a loaded file.",
    "model": "the script builds another model for another number of workers.",
    "length": "the script takes another number of steps on another number of workers.",
    "step": (
        "a batch size, learning rate or data that follows the rank or the number of workers, "
        "unseeded input, or sync_batch_norm=False. Inside strategy.run, also a loss that is not "
        "divided by the global batch size, or a layer or a loss that mixes examples."
    ),
    "own data": (
        "the script uses strategy.per_worker, so its batches follow the number of workers, and one "
        "process trains differently. That is no fault, but such a script cannot be compared."
    ),
    "undivided": "the runs agree only because every worker computes the whole batch.",
    "mismatch": (
        "the workers differ from each other, as after an unseeded split or shuffle, or with a "
        "model that is built from a set. Seed and sort alike on all."
    ),
}

RunReport = dict[str, Any]  # What `Recorder.write_report` has written.


def verdict(workers: int, alone: RunReport | None, ours: RunReport | None) -> dict[str, Any]:
    """Returns the result. A report is None if that run has died, or was not started."""
    error = failure(alone, "alone") or failure(ours, f"on {workers} workers")
    alone, ours = alone or {}, ours or {}
    difference = dict(ours.get("difference") or {})
    kind = difference.pop("kind", "mismatch" if ours.get("is_mismatch") else None)
    if not (kind or error) and ours["steps"] != alone["steps"]:
        kind = "length"
    if kind in ("start", "step", "length") and ours.get("has_own_data"):
        kind = "own data"
    if not (kind or error) and ours.get("divided") == 0:
        kind = "undivided"
    seconds = {"alone": alone.get("seconds_a_step"), "workers": ours.get("seconds_a_step")}
    return {
        "ok": not (kind or error),
        "workers": workers,
        "steps": ours.get("steps", 0),
        "largest_difference": ours.get("largest"),
        "first_difference": difference or None,
        "cause": _CAUSES.get(kind),
        "error": error,
        "notices": ours.get("notices", []),
        "divided": ours.get("divided"),
        "explanation": ours.get("explanation"),
        "seconds_a_step": seconds,
        "speedup": alone["seconds_a_step"] / seconds["workers"] if all(seconds.values()) else None,
    }


def failure(report: RunReport | None, where: str) -> str | None:
    """Returns why a run has given nothing to compare, or None."""
    if report is None:
        return f"The script has died {where}."
    if report["error"]:
        return f"The script has failed {where}: {report['error']}"
    if not report["has_strategy"]:
        return "The script distributes nothing: it calls no fit, and makes no MultiWorkerStrategy."
    return None if report["steps"] else "The script trains nothing with its strategy."


def as_text(result: dict[str, Any]) -> str:
    workers, first = result["workers"], result["first_difference"]
    if result["error"]:
        lines = [result["error"]]
    elif first:
        size = "" if first["difference"] is None else f", by up to {first['difference']:.3g}"
        where = f"at step {first['step']}, in {first['variable']}{size}"
        lines = [f"DIFFERENT on {workers} workers: first {where}."]
    elif result["ok"]:
        lines = [f"SAME, but for rounding, over {result['steps']} steps on {workers} workers."]
    else:
        lines = [f"FAILED on {workers} workers, although {result['steps']} steps agree."]
    if (largest := result["largest_difference"]) and not (first or result["error"]):
        where = f"in {largest['variable']} at step {largest['step']}"
        lines.append(f"The largest difference is {largest['difference']:.3g}, {where}.")
    if result["cause"]:
        lines.append(f"Likely cause: {result['cause']}")
    lines += [f"Notice: {notice}" for notice in result["notices"]]
    lines += filter(None, [result["explanation"]])
    if speedup := result["speedup"]:
        alone, ours = (1000 * x for x in result["seconds_a_step"].values())
        lines.append(
            f"A step takes {alone:.3g} ms alone and {ours:.3g} ms on {workers} workers: "
            f"{speedup:.2f} times the speed."
        )
    return "\n".join(lines)
