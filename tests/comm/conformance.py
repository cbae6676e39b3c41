"""What every engine must do. Each check runs on all ranks, with different data on each."""

import numpy as np
import pytest
import tensorflow as tf

from tf_crossdev.comm import any_tensor

FLOATS = [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128]
INTEGERS = [tf.int8, tf.uint8, tf.int16, tf.int32, tf.int64]
SHAPES = [(), (0, 3), (1,), (3, 5), (1031,)]
SHRINK = 1  # Divides the large sizes, for a worker whose chunks are that much smaller.


def sample(rank, shape, dtype=tf.float32):
    """Small whole numbers, whose sums are exact in every dtype."""
    numbers = np.random.default_rng([rank, *shape]).integers(0, 16, shape)
    return np.asarray(numbers * (1 + 2j) if dtype.is_complex else numbers).astype(
        dtype.as_numpy_dtype
    )


def total(comm, shape, dtype=tf.float32):
    return sum(sample(rank, shape, dtype) for rank in range(comm.size)).astype(dtype.as_numpy_dtype)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def traced(function):
    # Users reach a Communicator only through functions that AutoGraph leaves alone.
    return tf.function(function, autograph=False)


def eager_and_traced(function):
    return [function(), traced(function)()]


def sums_a_list_of_all_dtypes_and_shapes_in_one_collective(comm):
    kinds = [(shape, dtype) for dtype in FLOATS + INTEGERS for shape in SHAPES]
    before = comm.stats()["rounds"]
    tensors = [tf.constant(sample(comm.rank, *kind)) for kind in kinds]
    for sums in eager_and_traced(lambda: comm.all_reduce(tensors)):
        assert_same(sums, [total(comm, *kind) for kind in kinds])
    assert comm.stats()["rounds"] - before == (2 if comm.size > 1 else 0)
    assert_same(tensors, [sample(comm.rank, *kind) for kind in kinds])


def sums_tensors_of_many_chunks_and_keeps_earlier_results(comm):
    shapes = [(1_300_021 // SHRINK,), (7,), (300 // SHRINK, 1001)]
    variables = [tf.Variable(sample(comm.rank, shape)) for shape in shapes]
    shared = traced(lambda: comm.all_reduce([v.read_value() for v in variables]))
    reusable = traced(lambda k: comm.all_reduce([v * k for v in variables]))
    results = [(k, reusable(tf.constant(k))) for k in (2.0, 3.0)] + [(1, shared()) for _ in "abc"]
    for k, sums in results:
        assert_same(sums, [k * total(comm, shape) for shape in shapes])
    assert_same(variables, [sample(comm.rank, shape) for shape in shapes])


def scatters_the_sums_of_each_workers_rows(comm):
    shapes = [(300 // SHRINK, 1001), (7,), (5, 3), (0, 2)]
    random = np.random.default_rng(0)
    bounds = [[0, *sorted(random.integers(0, x[0] + 1, comm.size - 1)), x[0]] for x in shapes]
    bounds[1] = []
    tensors, crossing = [sample(comm.rank, x) for x in shapes], comm.scattering(bounds)
    spans = [slice(*x[comm.rank : comm.rank + 2] or [None]) for x in bounds]

    def reduce():
        return comm.all_reduce(list(map(tf.constant, tensors)), crossing=crossing)

    for sums in eager_and_traced(reduce):
        own = [x[span] for x, span in zip(sums, spans, strict=True)]
        assert_same(own, [total(comm, x)[span] for x, span in zip(shapes, spans, strict=True)])


def sums_exactly_and_divides_before_narrowing(comm):
    big = tf.constant(2**53 + 1 if comm.rank == 0 else 2, tf.int64)
    assert comm.all_reduce([big])[0].numpy() == 2**53 + 1 + 2 * (comm.size - 1)
    halves = [tf.constant(60000, tf.float16), tf.constant(comm.rank + 1.0)]
    assert_same(
        comm.all_reduce(halves, divisor=comm.size),
        [np.float16(60000), np.float32((comm.size + 1) / 2)],
    )


def gives_the_same_bits_everywhere_and_every_time(comm):
    values = tf.constant(np.random.default_rng(comm.rank).normal(size=50_001 // SHRINK), tf.float32)
    first, second = (comm.all_reduce([values])[0] for _ in "ab")
    assert_same([second, comm.broadcast([first])[0]], [first.numpy()] * 2)


def gathers_unequal_numbers_of_rows(comm):
    def shapes(rank):
        return [
            (rank, 3),
            (0, 2),
            (2, 0),
            (300_000 // SHRINK * (rank == 1) + 1,),
            (comm.size - rank, 2, 2),
        ]

    dtypes = [tf.float32, tf.int64, tf.float32, tf.complex64, tf.bfloat16]
    parts = [
        [sample(rank, *kind) for kind in zip(shapes(rank), dtypes, strict=True)]
        + [np.array([rank % 2 == 0])]
        for rank in range(comm.size)
    ]
    own = [tf.constant(part) for part in parts[comm.rank]]
    for joined, rows in eager_and_traced(lambda: comm.all_gather(own)):
        assert_same(joined, [np.concatenate(column) for column in zip(*parts, strict=True)])
        assert rows.numpy().T.tolist() == [[len(part) for part in theirs] for theirs in parts]
    assert comm.all_gather([tf.zeros([0, 2])]).tensors[0].shape == (0, 2)


def sends_each_worker_its_own_rows(comm):
    def parts(sender, receiver):
        shapes = [
            (sender + receiver, 3),
            (0, 2),
            (400_000 // SHRINK * ((sender, receiver) == (0, 1)) + 1,),
        ]
        kinds = zip(shapes, [tf.float32, tf.int64, tf.int32], strict=True)
        return [sample(sender * 64 + receiver, *kind) for kind in kinds]

    sent, due = (
        list(zip(*(parts(*pair(other)) for other in range(comm.size)), strict=True))
        for pair in (lambda other: (comm.rank, other), lambda other: (other, comm.rank))
    )
    own, counts = [tf.constant(np.concatenate(x)) for x in sent], [[*map(len, x)] for x in sent]
    for came, rows in eager_and_traced(lambda: comm.all_to_all(own, counts)):
        assert_same(came, [np.concatenate(x) for x in due])
        assert rows.numpy().tolist() == [[*map(len, x)] for x in due]


def an_optional_gather_gives_way(comm):
    for absent in {0, comm.size - 1} if comm.size > 1 else ():
        if comm.rank != absent:
            (joined,), rows = comm.all_gather([tf.ones([2, 3])], optional=True)
            assert joined.shape == (0, 3) and (rows.numpy() == -1).all()
        assert comm.all_reduce([tf.constant(1)])[0] == comm.size
    assert comm.all_gather([tf.ones([2])], optional=True).rows.numpy().tolist() == [[2] * comm.size]


def broadcasts_from_every_root(comm):
    kinds = [
        ((), tf.int64),
        ((0, 3), tf.float32),
        ((400_003 // SHRINK,), tf.float32),
        ((3,), tf.complex64),
    ]
    own = [tf.constant(sample(comm.rank, *kind)) for kind in kinds]
    for root in range(comm.size):
        for received in eager_and_traced(lambda root=root: comm.broadcast(own, root=root)):
            assert_same(received, [sample(root, *kind) for kind in kinds])
    assert comm.broadcast([tf.zeros([0])])[0].shape == (0,)
    comm.barrier()


def moves_strings_and_ragged_and_sparse_tensors(comm):
    def of(rank):
        words = [[b"\xff\x00" * rank, b""], [b"w", str(rank).encode()]]
        return words, [[rank] * rank, []], np.eye(2, 3, dtype="int32") * (rank + 1)

    words, ragged, dense = of(comm.rank)
    own = [tf.constant(words), tf.ragged.constant(ragged, tf.int32, 1), tf.sparse.from_dense(dense)]
    everyone = list(zip(*map(of, range(comm.size)), strict=True))
    for words, ragged, sparse in eager_and_traced(lambda: any_tensor.gather(comm, own, "any")):
        assert words.numpy().tolist() == [row for part in everyone[0] for row in part]
        assert ragged.to_list() == [row for part in everyone[1] for row in part]
        assert_same([tf.sparse.to_dense(sparse)], [np.concatenate(everyone[2])])


def keeps_collectives_in_program_order(comm):
    variables = [tf.Variable(float(10**i * (comm.rank + 1))) for i in range(4)]
    work = tf.ones([400, 400] if comm.rank == 0 else [1, 1])

    @traced
    def slow():
        return comm.all_reduce([variables[0] + 0 * tf.reduce_sum(work @ work @ work)])[0]

    @traced
    def quick():
        return comm.all_reduce([variables[1] * 1])[0]

    @traced
    def program(yes):
        first, second = slow(), quick()
        third = tf.cond(yes, lambda: comm.all_reduce([variables[2] * 1])[0], lambda: 0.0)
        _, fourth = tf.while_loop(
            lambda i, _: i < 2,
            lambda i, so_far: (i + 1, so_far + comm.all_reduce([variables[3] * 0.5])[0]),
            (0, 0.0),
        )
        return first, second, third, fourth

    for _ in range(10):
        sums = [float(x) for x in program(tf.constant(True))]
        assert sums == [10**i * comm.size * (comm.size + 1) / 2 for i in range(4)]


def refuses_what_it_cannot_do_and_goes_on(comm):
    with pytest.raises(TypeError, match="bool"):
        comm.all_reduce([tf.constant(True)])
    with pytest.raises(ValueError, match="scalar"):
        comm.all_gather([tf.constant(1)])
    with pytest.raises(ValueError, match="no worker"):
        comm.broadcast([tf.constant(1)], root=comm.size)
    with pytest.raises(ValueError, match="1 to 65536 tensors"):
        comm.all_reduce([tf.constant(1)] * 65537)
    comm.barrier()


CHECKS = [
    sums_a_list_of_all_dtypes_and_shapes_in_one_collective,
    sums_tensors_of_many_chunks_and_keeps_earlier_results,
    scatters_the_sums_of_each_workers_rows,
    sums_exactly_and_divides_before_narrowing,
    gives_the_same_bits_everywhere_and_every_time,
    gathers_unequal_numbers_of_rows,
    sends_each_worker_its_own_rows,
    an_optional_gather_gives_way,
    broadcasts_from_every_root,
    moves_strings_and_ragged_and_sparse_tensors,
    keeps_collectives_in_program_order,
    refuses_what_it_cannot_do_and_goes_on,
]


def check_all(comm):
    for check in CHECKS:
        check(comm)
    return comm.engine
