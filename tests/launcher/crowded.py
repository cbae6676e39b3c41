"""Many workers of one node that load no TensorFlow.

Run by itself, it takes 64 through the manual's lines for Spark, with a stand-in for Spark.
"""

import json
import multiprocessing
import re
import sys
from pathlib import Path
from types import SimpleNamespace

from tf_crossdev.cluster import find_cluster
from tf_crossdev.cluster.control.channel import Channel

_MANUAL = Path(__file__).parents[2] / "docs/launching.md"
(SPARK_RECIPE,) = re.findall(r"\n(import json.*?)```", _MANUAL.read_text(), re.S)


def meet():
    """Returns the ranks of all workers, after meeting them at worker 0's TCP port."""
    cluster = find_cluster()
    channel = Channel(cluster, 120)
    ranks = channel.share("rank", cluster.rank)
    channel.close(linger=120)
    return ranks


class Spark:
    """The SparkContext, its RDD and the BarrierTaskContext in one."""

    def __init__(self, size):
        self._size, self._context = size, multiprocessing.get_context("fork")
        self._gathered = self._context.Array("i", size)
        self._barrier, self._results = self._context.Barrier(size), self._context.Queue()
        self.parallelize = self.barrier = self.get = lambda *_: self

    def mapPartitions(self, task):
        def run():
            self._results.put(*task(None))

        for rank in range(self._size):
            self._rank = rank
            self._context.Process(target=run, daemon=True).start()
        return self

    def collect(self):
        return [self._results.get(timeout=120) for _ in range(self._size)]

    def partitionId(self):
        return self._rank

    def getTaskInfos(self):
        return [SimpleNamespace(address="127.0.0.1:7077")] * self._size

    def allGather(self, text):
        self._gathered[self._rank] = int(text)
        self._barrier.wait(120)
        return list(map(str, self._gathered))


if __name__ == "__main__":
    names = {"sc": Spark(64), "train": meet}
    sys.modules["pyspark"] = SimpleNamespace(BarrierTaskContext=names["sc"])
    exec(SPARK_RECIPE, names)
    print(json.dumps(names["results"]))
