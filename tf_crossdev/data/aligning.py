"""Finds out whether the workers were given the same data, and has them go through it alike."""

import base64
import functools
import secrets
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import failures
from tf_crossdev.data.rebuilding import Rebuilt
from tf_crossdev.data.shuffles import Shuffles, skip_gaps_when_repeating
from tf_crossdev.data.stages import CannotMoveError, Dataset, Stage
from tf_crossdev.errors import CrossDevError


class Aligned:
    """A pipeline with the chief's seeds, and with its list of files in the chief's order."""

    def __init__(self, dataset: Dataset, comm: Communicator, earlier: Any = None) -> None:
        """`earlier` is the `order()` of a run to go on from. Raises `MismatchError`."""
        self.top, self._comm = Stage(dataset), comm
        self.obstacle = ""  # Why the workers may not read alike even so.
        self.folders_differ = False
        stages = self.top.walk()
        self._listing = _Listing.among(stages)
        self._movable = self.top.walk(stop_at="cache")  # What a cache holds has its order for good.
        self._shuffles = shuffles = [stage for stage in self._movable if stage.kind == "shuffle"]
        self.shuffles = Shuffles(self.top, shuffles, comm)
        own = {
            "kinds": [stage.kind for stage in stages],
            "seeds": [stage.own_seeds for stage in shuffles],
            "spare": [1 + secrets.randbits(62) for _ in shuffles],
            "tokens": [stage.token for stage in shuffles],
            **self._source_digests(stages if comm.size > 1 else [], int(dataset.cardinality())),
        }
        everyones = any_tensor.share(comm, own, "a new dataset")

        def differ(key: str) -> list[int]:
            return [rank for rank, one in enumerate(everyones) if one[key] != everyones[0][key]]

        if differ("listing") and (differ("rest") or differ("kinds") or not self._reorder()):
            self.obstacle = "the workers list their examples differently"
        if (self.obstacle or differ("rest")) and differ("loosely"):
            raise failures.different_data(differ("loosely"))
        if differ("kinds"):
            self.obstacle = "the workers' pipelines have different stages"
            return
        if earlier and len(earlier["seeds"]) != len(shuffles):
            earlier = None
        for i, stage in enumerate(shuffles):
            seeds = [tuple(one["seeds"][i]) for one in everyones]
            wanted, afresh = seeds[0], False
            is_counted = bool(earlier and "counts" in earlier and earlier["counts"][i] is not None)
            if earlier and any(earlier["seeds"][i]):
                wanted = tuple(earlier["seeds"][i])
                # That run has moved this very shuffle on, or it does not say.
                afresh = not earlier["tokens"] or earlier["tokens"][i] == everyones[0]["tokens"][i]
                afresh &= not is_counted  # Then it is set back.
            elif not any(wanted) and stage.reshuffles:  # One order for good must stay the user's.
                wanted = everyones[0]["spare"][i], 1
            if any(wanted) and (afresh or set(seeds) != {wanted}):
                stage.reseed(wanted, goes_on=is_counted or (wanted == seeds[0] and not afresh))
        if earlier and not self.obstacle and earlier["listing"] != self._listed:
            wanted_rows = np.frombuffer(base64.b64decode(earlier["listing"]), np.int64)
            if (order := _order_for(self._listing.row_digests(True), wanted_rows)) is not None:
                self._take(order)
        gaps = earlier and earlier.get("gaps")
        must_move = bool(gaps) and skip_gaps_when_repeating(self.top, shuffles, gaps)
        try:
            Rebuilt(self.top)
        except CannotMoveError as error:
            if must_move:
                raise CrossDevError(
                    "The job cannot go on exactly from its backup: training and validation share "
                    f"a repeated shuffle, and the stage {error} comes after it. Shuffle them "
                    "separately."
                ) from None
            for stage in stages:
                stage.seeds = stage.order = None

    def order(self) -> dict[str, Any]:
        """What an equal pipeline needs to give the same batches, whatever chance has done to it."""
        return {
            "seeds": [stage.seeds or stage.own_seeds for stage in self._shuffles],
            "tokens": [stage.token for stage in self._shuffles],
            "listing": self._listed,
        }

    def listed_rows(self) -> np.ndarray:
        """Returns a digest for each example of the longest source of strings, such as files."""
        return self._listing.row_digests(True)

    def lists(self, stage: Stage) -> bool:
        return stage in self._listing.stages

    @functools.cached_property
    def _listed(self) -> str:
        return base64.b64encode(self.listed_rows()[self._listing.order]).decode()

    def _source_digests(self, stages: list[Stage], cardinality: int) -> dict[str, int]:
        found: dict[str, list[int]] = {"listing": [], "rest": [], "loosely": []}
        for stage in stages:
            for tensor in stage.source_tensors():
                exact = loose = checksums.of_tensor(tensor)
                if tensor.dtype == tf.string:  # Files may lie elsewhere, and come in any order.
                    loose = int(checksums.of_rows(base_names(tf.reshape(tensor, [-1]))).sum())
                elif stage.kind == "tensor" and tensor.dtype.is_integer and tensor.ndim == 1:
                    # Such as the starts of windows, which Keras shuffles beforehand.
                    loose = int(checksums.of_rows(tensor).sum())
                found["listing" if stage in self._listing.stages else "rest"].append(exact)
                found["loosely"].append(loose)
        return {key: checksums.of_array([cardinality, *numbers]) for key, numbers in found.items()}

    def _reorder(self) -> bool:
        """Whether the workers' listings hold the same examples."""
        for by_base_name in (False, True):
            own = self._listing.row_digests(by_base_name)
            (chiefs,) = any_tensor.from_worker(self._comm, [tf.constant(own)], "the chief's order")
            order = _order_for(own, np.asarray(chiefs))
            if not self._comm.count([order is None], "whether the examples differ")[0]:
                self._take(order)
                self.folders_differ = by_base_name
                return True
        return False

    def _take(self, order: Any) -> None:
        self._listing = self._listing._replace(order=order)
        vars(self).pop("_listed", None)
        if all(stage in self._movable for stage in self._listing.stages):
            for stage in self._listing.stages:
                stage.order = order


def _order_for(own: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    """In which to take `own` to get `wanted`, if there is one."""
    if not np.array_equal(np.sort(own), np.sort(wanted)):
        return None
    order = np.empty(len(own), np.int64)
    order[np.argsort(wanted, kind="stable")] = np.argsort(own, kind="stable")
    return order


class _Listing(NamedTuple):
    """The longest source of strings, such as file names, and those beside it, such as labels."""

    stages: list[Stage]
    order: Any = slice(None)

    @classmethod
    def among(cls, stages: list[Stage]) -> "_Listing":
        slices = [stage for stage in stages if stage.kind == "tensor_slice"]
        strings = [x for stage in slices for x in stage.source_tensors() if x.dtype == tf.string]
        longest = max(map(len, strings), default=0) or None
        return cls([stage for stage in slices if len(stage.dataset) == longest])

    def _tensors(self) -> list[tf.Tensor]:
        return [x for stage in self.stages for x in stage.source_tensors()]

    def row_digests(self, by_base_name: bool) -> np.ndarray:
        columns = [checksums.of_rows(base_names(x) if by_base_name else x) for x in self._tensors()]
        return checksums.of_rows(np.stack(columns, 1)) if columns else np.zeros(0, np.int64)


def base_names(tensor: Any) -> Any:
    """A string that is no path, as in a record, is left as it is."""
    if not isinstance(tensor, tf.Tensor) or tensor.dtype != tf.string:
        return tensor
    return tf.strings.regex_replace(tensor, "^.*/", "")
