"""What the launchers start. Each worker writes what it saw into the folder that it is given."""

import json
import os
import socket
import sys
from pathlib import Path

import keras

import tf_crossdev
from tests.keras.parity import data, network, trained


def train(scope):
    keras.utils.set_random_seed(0)
    with scope():
        model = network()
        model.compile("sgd", "mse")
    return [x.tolist() for x in trained(model, *data(11), batch_size=4)["weights"]]


if __name__ == "__main__":
    strategy = tf_crossdev.MultiWorkerStrategy(timeout=120)
    seen = {
        "engine": strategy.engine,
        "workers": strategy.num_workers,
        "host": socket.gethostname(),
        "named": strategy.cluster_resolver.cluster_spec().as_dict().get("worker"),
        "cpus": sorted(os.sched_getaffinity(0)),
        "weights": train(strategy.scope),
    }
    Path(sys.argv[1], f"{strategy.rank}.json").write_text(json.dumps(seen))
