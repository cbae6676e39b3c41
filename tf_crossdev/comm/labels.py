"""Formats collectives' labels and mismatch errors, as `_native/core/collective.cc` does.

A label says what a collective is for, in the user's terms: "the optimizer's update". Details that
only serve the comparison between workers may follow, each after a tab. They are shown only when
the workers differ in nothing else.
"""

import itertools
from collections.abc import Sequence

from tf_crossdev.errors import MismatchError

_NOTHING = "nothing of the kind"


def title(operation: str, label: str) -> str:
    """Returns a text such as "all-reduce for the optimizer's update"."""
    shown = label.partition("\t")[0].replace("\n", " ")
    return f"{operation} for {shown}" if shown else operation


def mismatch(number: int, names: Sequence[str], descriptions: Sequence[str]) -> MismatchError:
    """Returns the error for workers whose collectives differ.

    A description has a line with the title and the details, and then a line for each tensor.
    """
    lines = (text.split("\n") for text in descriptions)
    headings, *tensors = itertools.zip_longest(*lines, fillvalue="no such tensor")
    fields = [heading.split("\t") for heading in headings]
    titles, details = tuple(x[0] for x in fields), [x[1:] for x in fields]
    where, differences = [titles[0]], []
    if len(set(titles)) > 1:
        where, differences = [], [titles]
    if differing := [i for i, versions in enumerate(tensors) if len(set(versions)) > 1]:
        differences.insert(0, tensors[differing[0]])
        where += [f"tensor {differing[0] + 1} of {len(tensors)}"] * (len(tensors) > 1)
    common = set.intersection(*map(set, details))
    own = zip(*differences, strict=True) if differences else details
    text = f"workers disagree in collective {number}" + f" ({', '.join(where)})" * bool(where)
    text += ":\n"
    for name, items in zip(names, own, strict=True):
        text += f"  {name}: {', '.join(x for x in items if x not in common) or _NOTHING}\n"
    return MismatchError(f"{text}Every worker must run the same reductions in the same order.")
