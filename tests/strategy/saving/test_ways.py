"""Every way to save has one writer, and leaves a whole model at every instant."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras.loop.test_models_and_callbacks import compiled_network
from tests.keras.parity import assert_equals_one_process, data, trained
from tests.marks import exhaustive
from tests.strategy.saving import watching, ways
from tests.strategy.saving.together import assert_one_writer, saved_by_all
from tests.strategy.saving.ways import WAYS, WITH_TABLES, fill
from tf_crossdev.strategy.saving import writer_election


@pytest.mark.parametrize("count", [2, exhaustive(3)])
def test_all_save_to_one_path_one_writes_and_all_load_at_once(count, tmp_path):
    results = workers.run_strategy(lambda s: saved_by_all(s, WAYS, tmp_path), count)
    assert_one_writer(results, tmp_path)


def test_a_remote_store_also_gets_one_writer(tmp_path):
    names = ["save_weights", "Checkpoint.write", "CheckpointManager", "save_optimizer_states"]

    def work(strategy):
        with watching.remote_store():
            found = saved_by_all(strategy, {x: WAYS[x] for x in names}, f"file://{tmp_path}")
            strategy.close()
        return found

    assert_one_writer(workers.run_strategy(work, 2), tmp_path)


def test_two_hosts_share_a_folder_without_locks_or_extended_attributes(hosts, tmp_path):
    names = ["save_weights", "save_weights, in shards", "CheckpointManager"]

    def work(strategy):
        socket.gethostname = lambda: f"host {strategy.rank // 2}"
        os.setxattr = watching.unsupported
        return saved_by_all(strategy, {x: WAYS[x] for x in names}, tmp_path)

    with hosts.started(workers.with_strategy(work, 1, {}), [0, 0, 1]) as processes:
        assert_one_writer(workers.results(processes), tmp_path)


def test_any_worker_saves_alone_inside_the_scope_and_waits_for_nobody(tmp_path):
    names = ["model.save", "save_to_preset", "CheckpointManager", "Checkpoint.write"]

    def work(strategy):
        found = []
        for i, way in enumerate(map(WAYS.get, names)):
            model, folder = ways.made(way, strategy), tmp_path / str(i)
            folder.mkdir(exist_ok=True)
            save = way.saver(model, folder)
            for rank in (0, 0, 1):
                if rank == strategy.rank:
                    fill(model, len(found))
                    with strategy.scope(), pytest.MonkeyPatch.context() as patch:
                        patch.setattr(writer_election, "_HEAD_START_SECONDS", 0.01)
                        save()
                    (folder / f"done {len(found)}").touch()
                workers.wait_for((folder / f"done {len(found)}").exists)
                found.append(way.read(model, folder))
                strategy.barrier()
        return found

    assert workers.run_strategy(work, 2) == [[{i} for i in range(12)]] * 2


def test_the_chief_writes_if_it_comes_within_its_head_start(tmp_path):
    def work(strategy):
        way = WAYS["Checkpoint.write"]
        fill(model := ways.made(way, strategy), strategy.rank)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writer_election, "_HEAD_START_SECONDS", 60)
            if strategy.is_chief:
                workers.wait_for((tmp_path / "waiting").exists)
            else:
                patch.setattr(time, "sleep", lambda _: (tmp_path / "waiting").touch())
            way.saver(model, tmp_path)()
        return way.read(model, tmp_path)

    assert workers.run_strategy(work, 2) == [{0}] * 2


def test_a_method_that_writes_only_on_the_chief_is_not_done_by_another(tmp_path):
    def work(strategy):
        class Own(ways.Preset):
            def save_to_preset(self, preset_dir):
                if strategy.is_chief:
                    super().save_to_preset(preset_dir)

        with strategy.scope():
            fill(model := ways.network(kind=Own), 3)
        if strategy.is_chief:
            workers.wait_for((tmp_path / "m").exists)
        model.save_to_preset(tmp_path / "m")
        strategy.barrier()
        return WAYS["save_to_preset"].read(model, tmp_path)

    assert workers.run_strategy(work, 2) == [{3}] * 2


def test_saves_without_collectives_between_them_end_with_the_last(tmp_path):
    def work(strategy):
        way, seen = WAYS["Checkpoint.write"], []
        model = ways.made(way, strategy)
        save, manage = way.saver(model, tmp_path), WAYS["CheckpointManager"].saver(model, tmp_path)
        for step in range(6):
            fill(model, 2 * step + strategy.rank)
            model.save_weights(tmp_path / f"{strategy.rank}.weights.h5")
            manage()
            save()
            seen.append(way.read(model, tmp_path))
        model.load_weights(tmp_path / f"{strategy.rank}.weights.h5")
        return seen, ways.numbers_in(model)

    for rank, (seen, own) in enumerate(workers.run_strategy(work, 2)):
        assert all(len(x) == 1 and min(x) >= 2 * step for step, x in enumerate(seen))
        assert own == {10 + rank}
    assert tf.train.latest_checkpoint(tmp_path) == f"{tmp_path}/ckpt-6"
    assert sorted(x.name for x in tmp_path.glob("ckpt*.index")) == ["ckpt-5.index", "ckpt-6.index"]


OF_SEVERAL_FILES = [
    "model.save, not zipped",
    "save_weights, in shards",
    "save_to_preset",
    "Checkpoint.write",
    "CheckpointManager",
    "Checkpoint.write, with a table",
]


def test_the_files_load_whole_at_every_step_of_a_commit(tmp_path):
    cases = [*((x, "") for x in OF_SEVERAL_FILES), ("Checkpoint.write", "file://")]

    def work(strategy):
        found = {}
        for i, (name, scheme) in enumerate(cases):
            way, folder = (WAYS | WITH_TABLES)[name], tmp_path / f"{i} live"
            folder.mkdir()
            save = way.saver(model := ways.made(way, strategy), f"{scheme}{folder}")
            with watching.remote_store():
                fill(model, 1)
                save()
                fill(model, 2)
                with watching.snapshots(folder, tmp_path / str(i)) as copies:
                    save()
            found[name, scheme] = [*copies, folder]
        return found

    for (name, _), copies in workers.run_strategy(work, 1)[0].items():
        way = (WAYS | WITH_TABLES)[name]
        model = way.make()
        seen = [way.read(model, copy) for copy in copies]
        olds = seen.count({1})
        assert 0 < olds < len(seen) and seen == [{1}] * olds + [{2}] * (len(seen) - olds), name


@pytest.mark.parametrize("is_on_this_host", [True, exhaustive(False)])
def test_a_worker_that_waits_for_a_writer_takes_over_when_it_dies(is_on_this_host, tmp_path):
    def work(rank):
        strategy, way = tf_crossdev.MultiWorkerStrategy(), WAYS["save_weights"]
        fill(model := ways.made(way, strategy), rank)
        if rank == 0:

            def die(_):
                (tmp_path / "writing").touch()
                workers.wait_for((tmp_path / "waiting").exists)
                os.kill(os.getpid(), signal.SIGKILL)

            model.layers[-1].save_own_variables = die
        else:
            workers.wait_for((tmp_path / "writing").exists)
            sleep = time.sleep
            time.sleep = lambda x: ((tmp_path / "waiting").touch(), sleep(x))
            if not is_on_this_host:
                socket.gethostname, writer_election._SILENCE_SECONDS = lambda: "another", 0.2
        way.saver(model, tmp_path)()
        return way.read(model, tmp_path)

    with workers.started(work, 2) as processes:
        assert processes[1].result() == {1}
    assert sorted(os.listdir(tmp_path)) == ["m.weights.h5", "waiting", "writing"]


def test_a_read_only_file_is_refused_on_all_workers_as_in_plain_keras():
    def refusal(model, path):
        with contextlib.ExitStack() as stack:
            if os.geteuid() == 0:  # Modes do not hold for root.
                os.seteuid(65534)
                stack.callback(os.seteuid, 0)
            return workers.error_of(model.save, path)

    def work(strategy):
        models = [ways.made(x, strategy) for x in (WAYS["model.save"], *WITH_TABLES.values())][:2]
        models[0].save(f"{folder}/warm.keras")
        errors = [refusal(model, path) for model in models]
        strategy.barrier()
        return errors

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        (path := Path(folder, "m.keras")).write_text("precious")
        path.chmod(0o444)
        plain = "PermissionError", f"[Errno 13] Permission denied: {str(path)!r}"
        assert workers.run_strategy(work, 2) == [[plain] * 2] * 2
        assert path.read_text() == "precious"
        assert sorted(os.listdir(folder)) == ["m.keras", "warm.keras"]


def test_fit_inside_the_scope_saves_checkpoints(tmp_path):
    def script(scope):
        path = tmp_path / f"{hasattr(scope, '__self__')}.keras"
        with scope():
            model = compiled_network(contextlib.nullcontext)
            result = trained(model, *data(8), callbacks=[keras.callbacks.ModelCheckpoint(path)])
        return result, keras.saving.load_model(path).get_weights()

    assert_equals_one_process(script, (2, 1))


def test_a_load_that_fails_changes_nothing(tmp_path):
    def work(strategy):
        model = ways.made(WAYS["model.save"], strategy)
        other = keras.Sequential([keras.Input([ways.WIDTH]), *ways.network().layers[:2]])
        other.add(keras.layers.Dense(3, use_bias=False))  # Only its last layer does not fit.
        fill(model, 7)
        for name in ("m.weights.h5", "m.h5"):
            (other.save if name == "m.h5" else other.save_weights)(tmp_path / name)
        tf.train.Checkpoint(model=other).write(tmp_path / "c")
        model.save(damaged := tmp_path / "m.keras")
        damaged.write_bytes(damaged.read_bytes().replace(np.float32([7] * 8).tobytes(), bytes(32)))
        fill(model, 1)
        loads = [(model.load_weights, x) for x in ("m.weights.h5", "m.h5", "m.keras")]
        loads.append((tf.train.Checkpoint(model=model).restore, "c"))
        return [(workers.error_of(x, tmp_path / y)[0], ways.numbers_in(model)) for x, y in loads]

    kinds = ["ValueError", "ValueError", "OSError", "ValueError"]
    assert workers.run_strategy(work, 1) == [[(kind, {1}) for kind in kinds]]


def test_all_take_part_in_saving_a_sync_on_read_variable_and_one_writes(tmp_path):
    def work(strategy):
        with strategy.scope():
            on_read, summed = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
            module = tf.Module()
            module.total = tf.Variable(0.0, synchronization=on_read, aggregation=summed)
        strategy.run(lambda: module.total.assign_add(strategy.rank + 1.0))
        with watching.commits() as commits:
            tf.train.Checkpoint(module).write(tmp_path / "c")
            tf.saved_model.save(module, tmp_path / "m")
        saved = tf.train.load_variable(tmp_path / "c", "total/.ATTRIBUTES/VARIABLE_VALUE")
        return len(commits), saved, float(tf.saved_model.load(tmp_path / "m").total)

    assert workers.run_strategy(work, 2) == [(2, 3, 3), (0, 3, 3)]


def test_the_chief_exports_a_trained_model_with_its_optimizer_inside_the_scope(tmp_path):
    def work(strategy):
        model = compiled_network(strategy.scope)
        trained(model, *data(4), epochs=1)
        if strategy.is_chief:
            with strategy.scope():
                tf.saved_model.save(model, tmp_path)
        strategy.barrier()
        return [x.numpy() for x in model.optimizer.variables]

    state = workers.run_strategy(work, 2)[1]
    loaded = tf.saved_model.load(tmp_path).optimizer._variables
    assert len(state) > 2 and state[-1].any()
    np.testing.assert_equal([x.numpy() for x in loaded], state)
