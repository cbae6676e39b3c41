"""Rebuilds a pipeline with new seeds, file orders or probes on some stages."""

import itertools

from tf_crossdev.data.tf_data.stages import CannotRebuildError, Dataset, Stage, cached_on
from tf_crossdev.errors import CrossDevError


def rebuild(top: Stage) -> dict[Stage, Dataset]:
    """Returns the dataset up to each stage. What needs no change is the user's own object.

    If a later stage cannot be rebuilt, it does without the probes, the new seeds and order, or
    both: the workers compare their batches anyway.
    """
    marks = {stage: (stage.probe, stage.seeds, stage.permutation) for stage in top.walk()}
    is_resumed = any(stage.after_each_pass for stage in marks)
    for aligns, probes in itertools.product([True] if is_resumed else [True, False], [True, False]):
        for stage, (probe, seeds, permutation) in marks.items():
            stage.probe = probe if probes else None
            stage.seeds, stage.permutation = (seeds, permutation) if aligns else (None, None)
        try:
            return _apply_marks(top)
        except CannotRebuildError as error:
            obstacle = str(error)
    if is_resumed:
        raise CrossDevError(
            "The job cannot resume exactly from its backup: training and validation share a "
            f"repeated shuffle, and the stage {obstacle} comes after it. Shuffle them separately."
        )
    raise ValueError(
        "An interleave without a cycle_length takes one from the cores that a worker may use, so "
        f"the batches would not be those of one process, and the stage {obstacle} after it keeps "
        "that from being corrected. Pass a cycle_length, or a number for num_parallel_reads."
    )


def _apply_marks(top: Stage) -> dict[Stage, Dataset]:
    built: dict[Stage, Dataset] = {}
    for stage in top.inputs_first():
        dataset, inputs = stage.dataset, [built[one] for one in stage.inputs]
        if stage.is_memory_cache:
            # It may be full already, and only a wrong order of its contents is worth losing that.
            if cores := next(filter(None, (one.cores for one in stage.walk())), None):
                dataset = cached_on(dataset, f"cache_{cores}", inputs[0].cache)  # For later loops.
        elif stage.is_changed or any(built[one] is not one.dataset for one in stage.inputs):
            dataset = stage.applied_to(inputs)
        built[stage] = stage.probe(dataset) if stage.probe else dataset
    return built
