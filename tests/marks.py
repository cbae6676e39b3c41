import pytest


def exhaustive(*values, id=None):
    """Parameters that `make test-all` runs and `make test` leaves out."""
    return pytest.param(*values, id=id, marks=pytest.mark.exhaustive)
