"""Real worker processes, forked from a server that has already imported TensorFlow."""

import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import secrets
import sys
import tempfile
import threading
import time
import traceback

import cloudpickle
import tensorflow as tf

import tf_crossdev
from tf_crossdev._util import log
from tf_crossdev.cluster import JOB_VARIABLE, free_ports
from tf_crossdev.cluster.tf_config import format_tf_config
from tf_crossdev.comm import process_group

CPUS = 6
_context = multiprocessing.get_context("forkserver")


def warm_up():
    _context.set_forkserver_preload(["tests.preload"])
    multiprocessing.forkserver.ensure_running()


def configure_tensorflow():
    gc.disable()  # After many traces, one collection can take half a minute.
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * CPUS)


def cpus(count):
    return [f"/cpu:{i}" for i in range(count)]


def _serve(pipe, threads, prepare, log_path):
    os.environ.update(threads)
    with open(log_path, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if prepare:
        cloudpickle.loads(prepare)()
    configure_tensorflow()
    with contextlib.suppress(EOFError):
        while True:
            call = pipe.recv_bytes()
            try:
                function, args, environment = cloudpickle.loads(call)
                os.environ.update(environment)
                outcome = function(*args), None
            except BaseException:
                outcome = None, traceback.format_exc()
            process_group.leave_all()  # As at a program's exit.
            sys.stdout.flush()
            pipe.send_bytes(cloudpickle.dumps(outcome))


class Process:
    def __init__(self, function, *args, environment=(), prepare=None):
        self._pipe, theirs = _context.Pipe()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        threads = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2"}
        arguments = threads | dict(environment), prepare and cloudpickle.dumps(prepare)
        self._process = _context.Process(
            target=_serve, args=(theirs, *arguments, self._log.name), daemon=True
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self.call(function, *args)

    def call(self, function, *args, environment=()):
        """A further call, once the previous one's outcome has been taken."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args, dict(environment))))

    def outcome(self, timeout):
        if not self._pipe.poll(max(0, timeout)):
            return None, "it did not finish in time"
        try:
            return cloudpickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join(5)
            return None, f"it died with exit code {self._process.exitcode}"

    def result(self, timeout=120):
        value, error = self.outcome(timeout)
        assert error is None, error
        return value

    def end(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()
        print(self.output()[-3000:], end="")
        self._log.close()

    def output(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()


def environments(count, addresses=None):
    addresses = addresses or [f"localhost:{port}" for port in free_ports(count)]
    job = secrets.token_hex(8)
    return [{"TF_CONFIG": format_tf_config(addresses, r), JOB_VARIABLE: job} for r in range(count)]


@contextlib.contextmanager
def ended(processes):
    try:
        yield processes
    finally:
        for process in processes:
            process.end()


def started(function, count, *, ranks=None):
    """`function(rank)` in each worker of a new cluster, or only in `ranks`."""
    cluster = environments(count)
    return ended([Process(function, r, environment=cluster[r]) for r in ranks or range(count)])


def results(processes, timeout=120):
    deadline = time.monotonic() + timeout
    outcomes = [process.outcome(deadline - time.monotonic()) for process in processes]
    errors = [f"process {i}: {error}" for i, (_, error) in enumerate(outcomes) if error]
    assert not errors, "\n".join(errors)
    return [value for value, _ in outcomes]


def run(function, count, timeout=120):
    with started(function, count) as processes:
        return results(processes, timeout)


def with_strategy(function, devices, options):
    def work(_):
        strategy = tf_crossdev.MultiWorkerStrategy(
            devices=cpus(devices), **{"timeout": 60, **options}
        )
        with contextlib.closing(strategy):
            return function(strategy)

    return work


class Pool:
    """Processes that serve one call after another, and so warm up only once."""

    def __init__(self):
        self._processes = []

    def start(self, function, environments):
        """`function(rank)` in as many processes as there are environments."""
        for rank, environment in enumerate(environments):
            if rank < len(self._processes):
                self._processes[rank].call(function, rank, environment=environment)
            else:
                self._processes.append(Process(function, rank, environment=environment))
        self._busy = self._processes[: len(environments)]

    def results(self):
        try:
            return results(self._busy, 600)  # Keras traces some applications for minutes.
        except BaseException:
            with ended(self._processes):
                self._processes = []
            raise


pool = Pool()


def run_strategy(function, count, devices=1, *, fresh=False, **options):
    """`function(strategy)` in each worker. `fresh` is for what happens only once in a process."""
    work = with_strategy(function, devices, options)
    if fresh:
        return run(work, count)
    pool.start(work, environments(count))
    return pool.results()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


def when(condition, action, *args):
    """Calls `action` from another thread, as soon as `condition()` holds."""
    threading.Thread(target=lambda: (wait_for(condition), action(*args)), daemon=True).start()


def error_of(function, *args, **kwargs):
    """The name and message of what the call raises."""
    try:
        value = function(*args, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        return type(error).__name__, str(error)
    raise AssertionError(f"no error, but {value!r}")


@contextlib.contextmanager
def logged():
    """Collects this process's log messages, also those that only worker 0 shows."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.unwrapped)
    level = log.logger.level
    log.logger.addHandler(handler)
    log.logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        log.logger.removeHandler(handler)
        log.logger.setLevel(level)
