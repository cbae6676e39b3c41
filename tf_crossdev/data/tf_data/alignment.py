"""Checks that the workers were given the same data, and makes them read it in the same order."""

import base64
import functools
import secrets
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import errors
from tf_crossdev.data.tf_data import interleaving
from tf_crossdev.data.tf_data.shuffles import Shuffles
from tf_crossdev.data.tf_data.stages import Dataset, Stage


class AlignedPipeline:
    """A pipeline whose stages are marked with worker 0's seeds, order of files and cycle lengths.

    Its *listing* is its longest source of strings, such as file names, together with the sources
    of the same length, such as labels. Workers may hold that in different orders.
    """

    def __init__(self, dataset: Dataset, comm: Communicator, saved: Any = None) -> None:
        """`saved` is the `order()` of a run to resume. Raises `MismatchError`."""
        self.top, self._comm = Stage(dataset), comm
        self.obstacle = ""  # Why the workers may still read different things.
        self.folders_differ = False
        stages = self.top.walk()
        self._listing = _listing_among(stages)
        self._permutation: Any = slice(None)  # Of the listing.
        self._movable = self.top.walk(stop_at="cache")  # What a cache holds has its order for good.
        self.shuffles = Shuffles(self.top, comm)
        own = {
            "kinds": [stage.kind for stage in stages],
            "seeds": [stage.own_seeds for stage in self.shuffles.stages],
            "spare": [1 + secrets.randbits(62) for _ in self.shuffles.stages],
            "tokens": [stage.token for stage in self.shuffles.stages],
            **self._source_checksums([] if comm.is_lone else stages, int(dataset.cardinality())),
        }
        by_rank = any_tensor.share(comm, own, "distributing a dataset")

        def differ(key: str) -> list[int]:
            return [rank for rank, theirs in enumerate(by_rank) if theirs[key] != by_rank[0][key]]

        if differ("listing") and (differ("rest") or differ("kinds") or not self._order_as_chief()):
            self.obstacle = "the workers list their examples differently"
        if (self.obstacle or differ("rest")) and differ("unordered"):
            raise errors.different_data(differ("unordered"))
        self._cores = interleaving.set_cycle_lengths(self.top, comm, saved)
        if differ("kinds"):
            self.obstacle = "the workers' pipelines have different stages"
            return
        if saved and len(saved["seeds"]) != len(self.shuffles.stages):
            saved = None
        self._reseed(by_rank, saved)
        if saved and not self.obstacle and saved["listing"] != self._encoded_listing:
            wanted = np.frombuffer(base64.b64decode(saved["listing"]), np.int64)
            if (permutation := _permutation(self.listing_checksums(), wanted)) is not None:
                self._permute(permutation)
        if saved and saved.get("gaps"):
            self.shuffles.skip_gaps_when_repeating(saved["gaps"])

    def order(self) -> dict[str, Any]:
        """Returns what an equal pipeline needs to give the same batches in another run."""
        return {
            "seeds": [stage.seeds or stage.own_seeds for stage in self.shuffles.stages],
            "tokens": [stage.token for stage in self.shuffles.stages],
            "listing": self._encoded_listing,
            "cores": self._cores,
        }

    def listing_checksums(self, by_base_name: bool = True) -> np.ndarray:
        """Returns a checksum for each example of the listing."""
        tensors = [x for stage in self._listing for x in stage.source_tensors()]
        columns = [checksums.of_rows(base_names(x) if by_base_name else x) for x in tensors]
        return checksums.of_rows(np.stack(columns, 1)) if columns else np.zeros(0, np.int64)

    def is_in_listing(self, stage: Stage) -> bool:
        return stage in self._listing

    @functools.cached_property
    def _encoded_listing(self) -> str:
        return base64.b64encode(self.listing_checksums()[self._permutation]).decode()

    def _source_checksums(self, stages: list[Stage], cardinality: int) -> dict[str, int]:
        found: dict[str, list[int]] = {"listing": [], "rest": [], "unordered": []}
        for stage in stages:
            for tensor in stage.source_tensors():
                exact = unordered = checksums.of_tensor(tensor)
                if tensor.dtype == tf.string:  # Files may lie elsewhere, and come in any order.
                    unordered = int(checksums.of_rows(base_names(tf.reshape(tensor, [-1]))).sum())
                elif stage.kind == "tensor" and tensor.dtype.is_integer and tensor.ndim == 1:
                    # Such as the starts of windows, which Keras shuffles beforehand.
                    unordered = int(checksums.of_rows(tensor).sum())
                found["listing" if stage in self._listing else "rest"].append(exact)
                found["unordered"].append(unordered)
        return {key: checksums.of_array([cardinality, *numbers]) for key, numbers in found.items()}

    def _reseed(self, by_rank: list[Any], saved: Any) -> None:
        """Gives each shuffle its saved seeds, or else worker 0's, or else a new one for all."""
        for i, stage in enumerate(self.shuffles.stages):
            seeds = [tuple(theirs["seeds"][i]) for theirs in by_rank]
            wanted, restarts = seeds[0], False
            is_counted = bool(saved and "counts" in saved and saved["counts"][i] is not None)
            if saved and any(saved["seeds"][i]):
                wanted = tuple(saved["seeds"][i])
                # The saved run has advanced this very object, or does not say whether it has.
                restarts = not saved["tokens"] or saved["tokens"][i] == by_rank[0]["tokens"][i]
                restarts &= not is_counted  # A saved count sets it back anyway.
            elif not any(wanted) and stage.reshuffles:  # A fixed order must stay the user's.
                wanted = by_rank[0]["spare"][i], 1
            if any(wanted) and (restarts or set(seeds) != {wanted}):
                stage.reseed(wanted, continues=is_counted or (wanted == seeds[0] and not restarts))

    def _order_as_chief(self) -> bool:
        """Takes worker 0's order, if all listings hold the same examples. Returns whether so."""
        for by_base_name in (False, True):
            own, label = self.listing_checksums(by_base_name), "agreeing on the order of a dataset"
            (wanted,) = any_tensor.from_worker(self._comm, [tf.constant(own)], label)
            permutation = _permutation(own, np.asarray(wanted))
            if not self._comm.count([permutation is None], label)[0]:
                self._permute(permutation)
                self.folders_differ = by_base_name
                return True
        return False

    def _permute(self, permutation: Any) -> None:
        self._permutation = permutation
        vars(self).pop("_encoded_listing", None)
        if all(stage in self._movable for stage in self._listing):
            for stage in self._listing:
                stage.permutation = permutation


def _listing_among(stages: list[Stage]) -> list[Stage]:
    slices = [stage for stage in stages if stage.kind == "tensor_slice"]
    strings = [x for stage in slices for x in stage.source_tensors() if x.dtype == tf.string]
    longest = max(map(len, strings), default=0) or None
    return [stage for stage in slices if len(stage.dataset) == longest]


def _permutation(own: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    """Returns the indices with which `own[indices] == wanted`, if there are such."""
    if not np.array_equal(np.sort(own), np.sort(wanted)):
        return None
    indices = np.empty(len(own), np.int64)
    indices[np.argsort(wanted, kind="stable")] = np.argsort(own, kind="stable")
    return indices


def base_names(tensor: Any) -> Any:
    """Strips the folders from a tensor of paths, and returns any other value as it is."""
    if not isinstance(tensor, tf.Tensor) or tensor.dtype != tf.string:
        return tensor
    return tf.strings.regex_replace(tensor, "^.*/", "")
