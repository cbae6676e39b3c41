"""Takes a new worker into a running `fit`.

The newcomer has run the script by itself up to here. It compares its `fit` with the job's, traces
and compiles, and then waits. Between two steps the job admits it and tells it its position. It goes
there as from a backup, and gets the state when its callbacks have seen the job's last step.
"""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import context, log
from tf_crossdev._util.tensors import checksums
from tf_crossdev.cluster.elastic.membership import JobEndedError
from tf_crossdev.comm import any_tensor
from tf_crossdev.data.feeds import Feed
from tf_crossdev.data.sources import DividedSource
from tf_crossdev.errors import MismatchError
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop import passes, standby
from tf_crossdev.keras.loop.backup import fingerprints
from tf_crossdev.keras.loop.backup.training_state import Backups, EpochProgress, from_chief
from tf_crossdev.keras.loop.callback_state import CallbackState
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.saving import writing

_LABEL = "the state for a new worker"


@contextlib.contextmanager
def saving_nothing_after_an_exit() -> Iterator[None]:
    """A worker that retires or fails to join still runs the script's `finally` blocks."""
    try:
        yield
    except (SystemExit, MismatchError):
        writing.is_left_out.set(True)
        raise


class Joining:
    """Both sides of it, for one `fit`."""

    def __init__(
        self,
        model: Any,
        callbacks: list[Any],
        loop: passes.Loop,
        backups: Backups,
        succession: standby.Succession,
    ) -> None:
        """`callbacks` are those that every worker runs. It must precede their `on_train_begin`."""
        self._model, self._loop, self._backups, self._succession = model, loop, backups, succession
        self._comm = model.distribute_strategy.extended.comm
        self._number = self._comm.begin_loop()
        self._callbacks = {key: CallbackState(x) for key, x in standby.by_key(callbacks).items()}
        self._apart = loop.exit_stack.enter_context(contextlib.ExitStack())
        self.is_entering = False  # Between the two parts of what a newcomer is told.

    def _fingerprint(self) -> fingerprints.Fingerprint:
        """The count of earlier fits in a backup's own is only right on the chief."""
        own = {
            key: x
            for key, x in self._backups.fingerprint.items()
            if key != fingerprints.EARLIER_FITS
        }
        kind = type(self._loop.inputs[0].source).__name__
        return own | {"data: how it is divided": checksums.of_bytes(kind.encode())}

    # The job's side

    def advertise(self) -> None:
        """Tells newcomers what they need to get ready. It must follow a step."""
        traces = self._model.train_function.step.random_state(is_always=True)
        notice = {"fingerprint": self._fingerprint(), "shapes": [shapes for shapes, _ in traces]}
        self._comm.advertise(self._number, notice)

    def has_newcomers(self) -> bool:
        return (
            self._comm.rank == 0
            and not self._comm.obstacle
            and bool(self._comm.members.newcomers())
        )

    def hand_over(self, steps: int, logs: Any) -> None:
        """Follows every planned change of the workers, after so many `steps` of the epoch."""
        if self._comm.transact(lambda: self._share_position(steps, logs)):
            self._comm.transact(self._share_state)

    # The newcomer's side

    def enter(self, epochs: int) -> EpochProgress | None:
        """Returns None if the job is past this `fit`, which the newcomer then runs by itself."""
        try:
            return self._enter(epochs)
        except JobEndedError as ending:
            log.warning(str(ending))
            sys.exit(128 + signal.SIGTERM)

    def _enter(self, epochs: int) -> EpochProgress | None:
        if (notice := self._comm.members.await_loop(self._number)) is None:
            return None
        if topics := fingerprints.differences(self._fingerprint(), notice["fingerprint"]):
            raise MismatchError(
                f"This worker cannot join the job, since its fit differs in: {', '.join(topics)}. "
                "Give it the same script, arguments and data, and seed what is random."
            )
        self._warm_up(notice["shapes"])
        if not self._comm.join(self._number):
            return None
        position = self._comm.transact(lambda: self._share_position(0, None))
        self._apart.enter_context(self._comm.apart())
        self._apart.enter_context(context.setting(writing.is_left_out, True))  # It lacks the state.
        self._backups.go_to(position, epochs)
        self._loop.is_behind, self.is_entering = position["has_validation"], True
        return EpochProgress(position["logs"], position["metrics"])

    def _warm_up(self, shapes: list[Any]) -> None:
        """Makes the job's traces, and a step on zeros, while the job still goes on."""
        step, source = self._model.train_function.step, self._loop.inputs[0].source
        specs = tf.nest.flatten(source.spec)
        if not shapes or not all(x is None or isinstance(x, tf.TensorSpec) for x in specs):
            return
        pairs = list(zip(shapes[0], specs, strict=True))
        if not all(x is None or (shape and None not in shape) for shape, x in pairs):
            return
        zeros = [None if x is None else tf.zeros(shape, x.dtype) for shape, x in pairs]
        total = len(next(x for x in zeros if x is not None))
        batch = tf.nest.pack_sequence_as(source.spec, zeros)
        step.follow([(own, []) for own in shapes])
        step.warm_up(Feed([batch], True, total, True, isinstance(source, DividedSource)))

    def finish_entering(self) -> None:
        self._apart.close()
        self._comm.transact(self._share_state)
        self.is_entering = False
        self._comm.note_state_taken()
        self.advertise()

    # What both do together

    def _share_position(self, steps: int, logs: Any) -> Any:
        """Returns None if there is no newcomer."""
        if not self._comm.count([self._comm.is_newcomer], _LABEL)[0]:
            return None
        own = None
        if self._comm.rank == 0:
            own = self._backups.position(steps, logs) | {
                "metrics": [variable.numpy() for variable in self._model.metrics_variables],
                "has_validation": len(self._loop.inputs) > 1 or self._loop.is_behind,
            }
        return from_chief(self._comm, own, _LABEL)

    def _share_state(self) -> None:
        model, comm = self._model, self._comm
        comm.joined_at = comm.moment
        model.train_function.feed_iterator().offer_again()
        own = {key: x.changed() for key, x in self._callbacks.items() if comm.is_newcomer}
        changed = any_tensor.share(comm, own, _LABEL)
        state = from_chief(comm, self._state(changed) if comm.rank == 0 else None, _LABEL)
        if comm.is_newcomer:
            self._take(state)
        variables.copy_from_chief(model, optimizers.held_by(model))
        seed = [compat.global_seed_state()] * state["has_seed"]
        used = model.train_function.step.first_variables() if state["has_traces"] else []
        consistency.copy_from_chief(
            comm, [*seed, *map(variables.inner, model.metrics_variables)], _LABEL
        )
        if comm.count([bool(used)], _LABEL)[0] == comm.size:
            consistency.copy_from_chief(comm, used, _LABEL)

    def _state(self, changed: list[dict[str, list[str]]]) -> dict[str, Any]:
        """Takes, by rank and callback, the attributes that a newcomer has changed."""
        model, functions = self._model, self._functions()
        return {
            "traces": {kind: x.step.random_state(is_always=True) for kind, x in functions.items()},
            "has_traces": bool(model.train_function.step.first_variables()),
            "has_seed": compat.global_seed_state() is not None,
            "is_built": model.optimizer is not None and model.optimizer.built,
            "standbys": self._succession.state(),
            "callbacks": {
                key: one.learned([name for theirs in changed for name in theirs.get(key, ())])
                for key, one in self._callbacks.items()
            },
        }

    def _functions(self) -> dict[str, Any]:
        found = {
            kind: getattr(self._model, f"{kind}_function") for kind in ("train", "test", "predict")
        }
        return {kind: function for kind, function in found.items() if function is not None}

    def _take(self, state: dict[str, Any]) -> None:
        model = self._model
        if state["is_built"]:
            compat.build_optimizer(model.optimizer, model.trainable_variables)
        if state["has_seed"]:
            compat.global_seed_generator()
        for kind, traces in state["traces"].items():
            getattr(model, f"make_{kind}_function")()
            self._functions()[kind].step.follow(traces)
        self._succession.note_chief_has_come(state["standbys"])
        for key, one in self._callbacks.items():
            one.take(state["callbacks"].get(key, {}))
