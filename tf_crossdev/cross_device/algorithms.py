"""All-reduce algorithms, as ordinary ops on per-device tensors.

Each takes one vector for each device, and those devices, and returns the sum on each device.
Every element is added up once and then copied, or added in the same order on two devices, so all
copies are equal bit for bit. TensorFlow moves a tensor to any device whose op reads it.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.packing import join, split
from tf_crossdev.cross_device.devices import Place, copy_to, is_gpu, on

Vectors = Sequence[tf.Tensor]
Algorithm = Callable[[Vectors, Sequence[Place]], list[tf.Tensor]]


def _add(vectors: Vectors, device: Place) -> tf.Tensor:
    with on(device):
        return tf.add_n(list(vectors))


def _join(pieces: Vectors, device: Place) -> tf.Tensor:
    with on(device):
        return join(pieces) if len(pieces) > 1 else tf.identity(pieces[0])


def _split_all(vectors: Vectors, pieces: int, devices: Sequence[Place]) -> list[list[tf.Tensor]]:
    results = []
    for vector, device in zip(vectors, devices, strict=True):
        with on(device):
            results.append(split(vector, pieces))
    return results


def ring(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
    """Passes each of n chunks around the ring twice: to collect the sum, and to deliver it."""
    n = len(devices)
    chunks = _split_all(vectors, n, devices)
    for hop in range(2 * (n - 1)):
        for chunk in range(n):
            sender, receiver = (chunk + hop) % n, (chunk + hop + 1) % n
            arriving, device = chunks[sender][chunk], devices[receiver]
            if hop < n - 1:
                chunks[receiver][chunk] = _add([arriving, chunks[receiver][chunk]], device)
            else:
                chunks[receiver][chunk] = copy_to(arriving, device)
    return [_join(own, device) for own, device in zip(chunks, devices, strict=True)]


def halving_doubling(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
    """Reduce-scatters by recursive halving, and then all-gathers by recursive doubling.

    Devices beyond the largest power of two hand their vector to a partner and get the sum back.
    """
    n = 1 << (len(devices).bit_length() - 1)
    held = list(vectors[:n])
    for extra in range(n, len(devices)):
        held[extra - n] = _add([held[extra - n], vectors[extra]], devices[extra - n])
    bits = [1 << level for level in range(n.bit_length() - 1)]
    for bit in bits:
        halves = _split_all(held, 2, devices[:n])
        held = [
            _add([halves[i][bool(i & bit)], halves[i ^ bit][bool(i & bit)]], devices[i])
            for i in range(n)
        ]
    for bit in reversed(bits):
        held = [_join([held[i & ~bit], held[i | bit]], devices[i]) for i in range(n)]
    return held + [copy_to(held[i], device) for i, device in enumerate(devices[n:])]


def sharded(summers: Sequence[Place] | None = None) -> Algorithm:
    """Returns an algorithm in which each of `summers`, by default each device, sums one shard."""

    def algorithm(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
        places = summers or devices
        shards = _split_all(vectors, len(places), devices)
        sums = [_add([own[i] for own in shards], place) for i, place in enumerate(places)]
        return [_join(sums, device) for device in devices]

    return algorithm


def nccl(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
    if not all(map(is_gpu, devices)):
        raise ValueError(
            f"'nccl' needs every value on a GPU, but they are on {list(devices)}. "
            "These would work: 'auto', 'ring', 'halving_doubling', 'sharded'."
        )

    def all_sum(*parts: tf.Tensor) -> list[tf.Tensor]:
        placed = [copy_to(part, device) for part, device in zip(parts, devices, strict=True)]
        return list(_tf.nccl_all_sum(placed))

    # NCCL's ops wait for each other, so they cannot run one by one.
    run = tf.function(all_sum, autograph=False) if tf.executing_eagerly() else all_sum
    return list(run(*vectors))


def side_by_side(algorithm: Algorithm, pieces: int) -> Algorithm:
    """Returns an algorithm that cuts the vectors into `pieces`, and reduces each by itself."""

    def pieced(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
        parts = _split_all(vectors, pieces, devices)
        sums = [algorithm([own[piece] for own in parts], devices) for piece in range(pieces)]
        return [_join([piece[i] for piece in sums], device) for i, device in enumerate(devices)]

    return pieced


def on_first(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
    """Sums on the first device and copies nothing back, for the first of two levels."""
    return [_add(vectors, devices[0])]


def two_level(groups: Sequence[Sequence[int]], within: Algorithm, across: Algorithm) -> Algorithm:
    """Returns an algorithm that sums within groups, then among their leaders, then copies."""

    def algorithm(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
        leaders = []
        for group in groups:
            sums = within([vectors[i] for i in group], [devices[i] for i in group])
            with tf.control_dependencies(sums):  # A session must run all of NCCL's ops.
                leaders.append(copy_to(sums[0], devices[group[0]]))
        totals = across(leaders, [devices[group[0]] for group in groups])
        source = {i: total for group, total in zip(groups, totals, strict=True) for i in group}
        return [copy_to(source[i], device) for i, device in enumerate(devices)]

    return algorithm
