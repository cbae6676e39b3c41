"""Makes a strategy for code that has none, and steps aside when the code makes its own."""

import contextlib
import functools
import importlib
import os
import signal
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from tf_crossdev._util import log
from tf_crossdev.cluster import Cluster, find_cluster
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.errors import WorkerLostError, WorkerTimeoutError
from tf_crossdev.launcher.unchanged import downloads, seeds
from tf_crossdev.launcher.unchanged.held_output import FILE_VARIABLE, HeldOutput

_WAYS_TO_JOIN = frozenset(
    ["CollectiveAllReduce", "KVStore", "MultiWorkerAllReduce", "MultiWorkerStrategy", "kvstore"]
)
_ONE_WORD = (
    "For a training loop of your own, make strategy = tf_crossdev.MultiWorkerStrategy(), and put "
    "@strategy.function on its step."
)
_NOTHING = (
    "nothing was distributed: each of the {} workers has run all of the script by itself. A Keras "
    f"model is divided among them in fit, evaluate and predict. {_ONE_WORD}"
)
_OWN_LOOP = (
    f"an optimizer is applied outside of fit, so every worker computes all of that. {_ONE_WORD}"
)


@contextlib.contextmanager
def helping(
    code: types.CodeType | None, seed: int | None = None, seed_apart: int | None = None
) -> Iterator[None]:
    """Encloses the user's `code`, once in a process. If that names a strategy, it gets no help.

    Other code gets the job's `seed`. If it then joins the workers by itself after all, this
    worker's generators get `seed_apart`, as far as the code has not seeded them.
    """
    worker = _Worker(seed_apart)
    if code is None or not _WAYS_TO_JOIN.intersection(_names_in(code)):
        worker.start_helping(seed)
    for name in (seeds.VARIABLE, FILE_VARIABLE):  # They are not for the processes that it starts.
        os.environ.pop(name, None)
    try:
        yield
    except BaseException as error:
        worker.end(error)
        raise
    worker.end(None)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


class _Worker:
    def __init__(self, seed_apart: int | None) -> None:
        self._seed_apart, self._thread = seed_apart, (os.getpid(), threading.get_ident())
        self._has_joined = self._is_helping = self._is_making = self._has_warned = False
        self._seed: seeds.CommonSeed | None = None
        self._output: HeldOutput | None = None
        self._strategy: Any = None
        self._patches = contextlib.ExitStack()  # They stay until the process ends.
        wrapt.register_post_import_hook(self._watch_groups, "tf_crossdev.comm.process_group")
        wrapt.register_post_import_hook(self._watch_stock_strategy, "tensorflow")

    def start_helping(self, seed: int | None) -> None:
        self._cluster = cluster = find_cluster()
        self._is_helping = True
        self._seed = seeds.CommonSeed(seeds.agreed_on(cluster) if seed is None else seed)
        self._output = HeldOutput() if cluster.rank or tickets.ticket() else None
        wrapt.register_post_import_hook(self._share_downloads, downloads.KERAS_MODULE)
        wrapt.register_post_import_hook(self._adopt_models, "keras")
        for name in ("tf_keras", "keras_hub"):
            wrapt.register_post_import_hook(self._serve_more, name)
        wrapt.register_post_import_hook(self._share_searches, "keras_tuner")

    def end(self, error: BaseException | None) -> None:
        if os.getpid() != self._thread[0]:  # A forked process has come back through the script.
            return
        status = error.code if isinstance(error, SystemExit) else error
        if status and self._output is not None:
            is_stopped = status == 128 + signal.SIGTERM or isinstance(error, KeyboardInterrupt)
            is_secondary = is_stopped or isinstance(error, WorkerLostError | WorkerTimeoutError)
            self._output.release(None if is_secondary else 2)
        has_divided = self._has_joined or (self._strategy and self._strategy.extended.has_stepped)
        if not (status or has_divided) and (cluster := find_cluster()).size > 1:
            log.job_warning(_NOTHING.format(cluster.size), cluster.rank)

    def strategy(self) -> Any:
        """Returns the strategy that it makes at the first call, or None if it must not help."""
        if not self._is_helping or self._thread != (os.getpid(), threading.get_ident()):
            return None
        if self._strategy is None:
            from tf_crossdev.multi_worker_strategy import MultiWorkerStrategy

            self._is_making = True
            try:
                self._strategy = MultiWorkerStrategy()
            finally:
                self._is_making = False
            self._strategy.extended.is_automatic = True
            if (comm := self._strategy.extended.comm).is_elastic and self._output is not None:
                comm.on_becoming_chief.append(functools.partial(self._output.release, None))
        return self._strategy

    def _note_joining(self) -> None:
        self._has_joined |= not self._is_making
        if self._is_helping and not self._is_making and self._seed is not None:
            self._is_helping = False
            self._seed.withdraw(self._seed_apart)
            if self._output is not None:
                self._output.release(1)

    # What follows runs when the user's code has imported a module.

    def _watch_groups(self, process_group: Any) -> None:
        def join(original: Any, _: Any, args: tuple[Cluster, ...], kwargs: Any) -> Any:
            if args[0].size > 1:
                self._note_joining()
            return original(*args, **kwargs)

        wrapt.wrap_function_wrapper(process_group, "GroupHandle.__init__", join)

    def _watch_stock_strategy(self, tf: Any) -> None:
        def join(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
            self._note_joining()
            return original(*args, **kwargs)

        wrapt.wrap_function_wrapper(tf.distribute.MultiWorkerMirroredStrategy, "__init__", join)

    def _share_downloads(self, file_utils: Any) -> None:
        once = downloads.once_for(self._cluster.identity, file_utils.config.keras_home)
        wrapt.wrap_function_wrapper(file_utils, "get_file", once)

    def _adopt_models(self, keras: Any) -> None:
        from tf_crossdev import multi_worker_strategy
        from tf_crossdev._util.patching import Patch, defining_class
        from tf_crossdev.strategy import adopters
        from tf_crossdev.strategy.saving import writing

        self._patches.enter_context(adopters.on_demand(self.strategy))
        self._patches.enter_context(multi_worker_strategy.outside_of_scope())
        optimizer = defining_class(keras.Optimizer, "apply")
        self._apply(
            [Patch(optimizer, "apply", self._note_update), Patch(writing, "save", self._save)]
        )

    def _serve_more(self, _: Any) -> None:
        importlib.import_module("keras")  # tf_keras may come without it.
        from tf_crossdev import multi_worker_strategy

        multi_worker_strategy.refresh_patches()

    def _share_searches(self, keras_tuner: Any) -> None:
        from tf_crossdev.launcher.unchanged import tuner

        self._apply(tuner.patches(keras_tuner, self.strategy))

    def _apply(self, patches: list[Any]) -> None:
        from tf_crossdev._util.patching import Patches

        self._patches.enter_context(Patches(lambda: patches).applied())

    def _note_update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A loop of the user's own may run for hours, so that is said at its start."""
        import tensorflow as tf

        if self._is_helping and not (self._has_warned or tf.distribute.has_strategy()):
            self._has_warned = True
            if self._cluster.size > 1:
                log.job_warning(_OWN_LOOP, self._cluster.rank)
        return original(*args, **kwargs)

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The workers elect a writer only once they have met."""
        import tensorflow as tf

        if tf.executing_eagerly() and not tf.distribute.has_strategy():
            self.strategy()
        return original(*args, **kwargs)
