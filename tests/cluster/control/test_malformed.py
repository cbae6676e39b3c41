"""Peers that have the key, and send what no worker would."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import workers
from tests.cluster.control import fuzzing
from tests.cluster.control.test_rendezvous import met, pair
from tests.cluster.control.test_strangers import assert_have_met, is_listening
from tf_crossdev import CrossDevError, WorkerLostError
from tf_crossdev.cluster import job_keys
from tf_crossdev.cluster.control import connections, listening
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.comm import gpus
from tf_crossdev.comm.engine_choice import EngineRequest
from tf_crossdev.comm.engines.collective_ops import CollectiveOpBuilder
from tf_crossdev.comm.process_group import ProcessGroup


def test_a_rank_that_is_out_of_range_or_no_number_is_refused_and_the_job_goes_on():
    first, second = pair()
    ((port, key),) = listening.ports_with_keys(
        first, first.addresses[0].port, job_keys.job_key(first)
    )
    with ThreadPoolExecutor(2) as threads:
        waiting = threads.submit(Channel, first, 60)
        workers.wait_for(lambda: is_listening(port))
        for rank in [-1, 0, 2, 10**30, 1.0, True, "1", None, [1]]:
            connection, answer = connections.call(
                first.addresses[0], key, fuzzing.HELLO | {"rank": rank}
            )
            connection.close()
            assert "from ranks 1 to 1" in answer["error"]
        assert_have_met(waiting, threads.submit(Channel, second, 60))


@pytest.mark.parametrize(
    "updates",
    [{"status": {"state": "left"}}, {"error": 7}, {str(i): 0 for i in range(65)}],
    ids=len,
)
def test_a_worker_that_sends_malformed_updates_is_dropped(updates):
    first, second = met(pair())
    with contextlib.closing(first), contextlib.closing(second), workers.logged() as said:
        for topic, value in updates.items():
            second.post(topic, value)
        second.heartbeat()
        with pytest.raises(WorkerLostError, match="worker 1"):
            first.share("next", None)
    assert "dropped worker 1" in said[0]


@pytest.mark.parametrize(
    ("topic", "value"),
    [
        ("generation", "1"),
        ("address", "node-a\0"),
        ("socket", 5),
        ("leader", -1),
        ("port", 65536),
        ("gpus", [7, False]),
        ("engines", {"request": []}),
    ],
)
def test_a_malformed_value_is_named_before_it_is_used(topic, value, monkeypatch):
    def post(self, own_topic, own):
        honest(self, own_topic, value if (self.cluster.rank, own_topic) == (1, topic) else own)

    def connect(cluster):
        request = EngineRequest("gloo", False)
        return workers.error_of(ProcessGroup, cluster, request, gpus.UsableGpus(), 60)[1]

    honest = Channel.post
    monkeypatch.setattr(Channel, "post", post)
    with ThreadPoolExecutor(2) as threads:
        for message in threads.map(connect, pair()):
            assert "worker 1" in message and f"has sent {value!r} for {topic!r}" in message


def test_a_missing_connection_or_too_little_memory_never_reaches_an_engine():
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda cluster: Rendezvous(cluster, 60), pair())
        with contextlib.closing(first), contextlib.closing(second):
            second._call = lambda *_: socket.socket().detach()
            linking = threads.submit(second.links, [0, 1])
            with pytest.raises(CrossDevError, match="says that it has connected"):
                first.links([0, 1])
            os.close(linking.result()[0])
            sharing = threads.submit(
                first.shared_memory, 0, lambda: os.open(os.devnull, os.O_RDONLY)
            )
            with pytest.raises(CrossDevError, match="has not passed 8192 bytes"):
                second.shared_memory(8192, None)
            os.close(sharing.result())


def test_the_collective_engine_refuses_a_negative_row_count():
    ops = CollectiveOpBuilder(0, ["worker 0", "worker 1"], 1)
    ops._agree = lambda *_, **__: tf.constant(True)
    ops._gather = lambda own, _: tf.stack([own, -tf.ones_like(own)])
    with pytest.raises(CrossDevError, match="an impossible size"):
        ops.all_gather([tf.ones([2])], False, "")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "0", "left"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=10)
@given(values)
@example(-1)
@example([])
@example("text")
@example(fuzzing.SIZE)
def test_any_value_in_any_place_of_a_message_is_taken_or_dropped(value):
    for parse, template in fuzzing.TEMPLATES:
        parse(template.replace(fuzzing.HOLE, json.dumps(value).encode()))


@given(st.binary(max_size=100))
@example(b"[" * 50_000)
@example(b"9" * 50_000)
@example(b"\xff" * 36)
def test_any_bytes_are_dropped(data):
    assert not fuzzing.as_unsigned_bytes(data)
    fuzzing.as_request(data)
    fuzzing.as_answer(data)
