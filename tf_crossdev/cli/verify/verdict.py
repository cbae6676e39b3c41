"""What the two runs' reports come to."""

import re
from typing import Any

# By what the workers have said or raised, the surest first.
_CAUSES = {
    "were given different data|have shuffled": (
        "an unseeded split or shuffle: the workers were given different data. Seed it."
    ),
    "have built different models": "the workers have built different models. Seed or sort alike.",
    "sync_batch_norm=True": (
        "unsynchronized batch normalization. Pass MultiWorkerStrategy(sync_batch_norm=True)."
    ),
    "draws its own": "random numbers that do not come from keras.random: {notice}",
    "read different batches": "an unseeded shuffle or random map in the input. Seed it.",
    "may not be that of one process|nothing checks|written by hand": (
        "a layer or a loss that mixes examples, or that is no mean over them: {notice}"
    ),
}
_BY_KIND = {
    "start": "the runs start from different values: an unseeded initializer, or a loaded file.",
    "model": "the script builds another model for another number of workers.",
    "length": "the script takes another number of steps on another number of workers.",
    "step": (
        "a layer or a loss that mixes examples, a loss that is not divided by the global batch "
        "size, a batch size or learning rate that follows the number of workers, or unseeded input."
    ),
}


def verdict(
    workers: int, alone: dict[str, Any] | None, ours: dict[str, Any] | None
) -> dict[str, Any]:
    """`ours` is None if the lone run has given nothing to compare with."""
    speeds = [report and report["seconds_a_step"] for report in (alone, ours)]
    difference = dict((ours or {}).get("difference") or {})
    kind = difference.pop("kind", None)
    cause, error = None, _failure(alone, "alone") or _failure(ours, f"on {workers} workers")
    if ours and alone and not error and not kind and ours["steps"] != alone["steps"]:
        kind = "length"
    said = [*(ours or {}).get("notices", []), (ours or {}).get("error") or ""]
    said = [text.removeprefix("tf_crossdev: ") for text in said]
    if kind in ("start", "model", "length"):
        cause = _BY_KIND[kind]
    elif kind or error:
        causes = _CAUSES.items() if kind else list(_CAUSES.items())[:2]
        found = (text.format(notice=x) for key, text in causes for x in said if re.search(key, x))
        cause = next(found, _BY_KIND["step"] if kind else None)
    elif undivided := next((text for text in said if "no faster" in text), None):
        mixes = "a layer or a loss that mixes examples: " * ("other examples" in undivided)
        cause = mixes + undivided
    return {
        "ok": not (cause or error),
        "workers": workers,
        "steps": ours["steps"] if ours else 0,
        "largest_difference": ours and ours["largest"],
        "first_difference": difference or None,
        "cause": cause,
        "error": error,
        "seconds_a_step": {"alone": speeds[0], "workers": speeds[1]},
        "speedup": speeds[0] / speeds[1] if speeds[0] and speeds[1] else None,
    }


def _failure(report: dict[str, Any] | None, where: str) -> str | None:
    if report is None:
        return f"The script has died {where}."
    if report["error"]:
        return f"The script has failed {where}: {report['error']}"
    if not report["has_strategy"]:
        return "The script makes no MultiWorkerStrategy."
    return None if report["steps"] else "The script trains nothing under its strategy's scope."


def as_text(result: dict[str, Any]) -> str:
    workers, first, largest = (
        result[k] for k in ("workers", "first_difference", "largest_difference")
    )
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
    if largest and not (first or result["error"]):
        where = f"in {largest['variable']} at step {largest['step']}"
        lines.append(f"The largest difference is {largest['difference']:.3g}, {where}.")
    if result["cause"]:
        lines.append(f"Likely cause: {result['cause']}")
    if speedup := result["speedup"]:
        alone, ours = (1000 * x for x in result["seconds_a_step"].values())
        lines.append(
            f"A step takes {alone:.3g} ms alone and {ours:.3g} ms on {workers} workers: "
            f"{speedup:.2f} times the speed."
        )
    return "\n".join(lines)
