import pytest

from tests.marks import exhaustive


@pytest.fixture(
    params=[
        pytest.param((2, 1), id="2 workers"),
        exhaustive((3, 1), id="3 workers"),
        exhaustive((2, 2), id="2x2 devices"),
        exhaustive((1, 4), id="1x4 devices"),
    ]
)
def layout(request):
    """Workers, and devices a worker."""
    return request.param


@pytest.fixture(params=[exhaustive((2, 1), id="2 workers"), pytest.param((3, 1), id="3 workers")])
def cluster(request):
    """For checks to which several devices a worker add nothing."""
    return request.param
