"""Digests the state that a traced function has outside of variables."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.compiler.graphs import effects


class Constant(NamedTuple):
    name: str
    digest: int
    is_scalar: bool


def tables_of(owners: Iterable[Any]) -> Iterator[Constant]:
    """Where there is no graph: the fixed lookup tables among objects' attributes."""
    for owner in owners:
        for table in vars(owner).values():
            if isinstance(table, tf.lookup.StaticHashTable):
                digest = checksums.of_table(*table.export())
                yield Constant(f"the lookup table of {owner.name!r}", digest, False)


def constants_behind(graph: tf.Graph, tensors: Iterable[tf.Tensor]) -> Iterator[Constant]:
    """The lookup tables and fixed tensors that `tensors` depend on."""
    outside = effects.captured(graph)
    for op in effects.needed_for(tensors):
        if op.type == "LookupTableFindV2" and op.inputs[0].ref() in outside:
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=outside[op.inputs[0].ref()],
                Tkeys=op.get_attr("Tin"),
                Tvalues=op.get_attr("Tout"),
            )
            yield Constant(f"the lookup table {op.name!r}", checksums.of_table(keys, values), False)
        elif op.type in ("Const", "Placeholder"):
            value = outside.get(op.outputs[0].ref()) if op.type == "Placeholder" else op.outputs[0]
            if isinstance(value, tf.Tensor) and value.dtype not in (tf.resource, tf.variant):
                array = tf.get_static_value(value)
                user = next(iter(op.outputs[0].consumers()), op)
                name = f"the constant of shape {value.shape} in {user.name!r}"
                yield Constant(name, checksums.of_array(array), value.shape.num_elements() == 1)
