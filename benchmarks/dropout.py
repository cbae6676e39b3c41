"""What it costs that each replica draws the very numbers of one process."""

from benchmarks import harness, tables, training
from benchmarks.harness import Prepare


def independent() -> Prepare:
    """Each replica draws its own numbers with Keras's own op."""
    from tf_crossdev.keras.adapters import draws

    draws.draw = lambda original, *args, **kwargs: original(*args, **kwargs)
    return training.train("ours", 2)


def main() -> None:
    peers = {
        "exact": harness.cluster(2, training.train, "ours", 2),
        "independent": harness.cluster(2, independent),
    }
    results = harness.compare(peers, ["tiny, dropout", "dense, dropout"], 3 * harness.PASSES)
    ratios = {"**exact / independent**": tables.ratios(results, ["exact"], "independent")}
    tables.show("examples a second", results, derived=ratios)


if __name__ == "__main__":
    main()
