import keras
import pytest

# Its Muon fails in one process too, and it cannot load a part of a PyDataset.
IS_OLD_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 13)


def exhaustive(*values, id=None):
    """Parameters that `make test-all` runs and `make test` leaves out."""
    return pytest.param(*values, id=id, marks=pytest.mark.exhaustive)
