"""Builds a pipeline anew from the first stage on that has been given other settings."""

from tf_crossdev.data.stages import CannotMoveError, Dataset, Stage


class Rebuilt:
    """The undivided pipeline up to each stage. What needs no change is the user's own object."""

    def __init__(self, top: Stage) -> None:
        """Raises `CannotMoveError`."""
        self._datasets: dict[Stage, Dataset] = {}
        for stage in top.inputs_first():
            self._datasets[stage] = self._build(stage)

    def __getitem__(self, stage: Stage) -> Dataset:
        return self._datasets[stage]

    def _build(self, stage: Stage) -> Dataset:
        inputs = [self[one] for one in stage.inputs]
        is_same = all(new is old.dataset for new, old in zip(inputs, stage.inputs, strict=True))
        if stage.is_memory_cache:
            # It may be full already. Only a wrong order of its contents is worth losing that.
            cores = next(filter(None, (one.cores for one in stage.walk())), None)
            dataset = stage.cache_for(cores, inputs[0]) if cores else stage.dataset
        else:
            dataset = stage.dataset if is_same and not stage.is_changed else stage.on(inputs)
        return stage.tap(dataset) if stage.tap else dataset


def rebuilt(top: Stage) -> Rebuilt:
    """Does without the taps if a stage after them cannot be rebuilt."""
    try:
        return Rebuilt(top)
    except CannotMoveError:
        for stage in top.walk():
            stage.tap = None
    try:
        return Rebuilt(top)
    except CannotMoveError as error:
        raise ValueError(
            "An interleave without a cycle_length takes one from the cores that a worker may "
            f"use, so the batches would not be those of one process, and the stage {error} after "
            "it keeps that from being put right. Pass a cycle_length, or a number for "
            "num_parallel_reads."
        ) from None
