"""Makes the random numbers in the workers' input agree, or differ, where that is needed."""

import random
import re
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.tf_data.stage_functions import StageFunction

_SEED_OFFSET = 1_000_003
_GENERATOR_STATE = re.compile("seed_generator_state|StateVar")  # Keras's, and TensorFlow's.


def broadcast_python_random_state(comm: Communicator) -> None:
    """Gives the `random` module the state that it has on worker 0."""
    version, numbers, rest = any_tensor.share(comm, random.getstate(), "shuffling the input")[0]
    random.setstate((version, tuple(numbers), rest))


def broadcast_global_states(comm: Communicator) -> None:
    """Does that for NumPy's global generator too. Callbacks of the chief's may have drawn."""
    broadcast_python_random_state(comm)
    own: Any = np.random.get_state(legacy=False)
    if own["bit_generator"] == "MT19937":
        own["state"]["key"] = own["state"]["key"].tolist()
        np.random.set_state(any_tensor.share(comm, own, "NumPy's random state")[0])


def offset_seeds(function: StageFunction, rank: int) -> None:
    """Keeps workers that have set one seed from adding the same noise to different examples."""
    if not (rank and function.is_random):
        return
    offset = rank * _SEED_OFFSET
    for variable in function.trace.graph.variables:
        if variable.dtype.is_integer and _GENERATOR_STATE.search(variable.name):
            variable.assign_add(tf.fill(variable.shape, tf.cast(offset, variable.dtype)))
    seeded = [n.attr for n in function.nodes if "seed2" in n.attr and _is_seeded(n.attr)]
    for attributes in seeded:
        attributes["seed2"].i += offset
    if seeded:
        function.apply_edits(f"_of_worker_{rank}")


def _is_seeded(attributes: Any) -> bool:
    return any(name in attributes and attributes[name].i for name in ("seed", "seed2"))
