import pytest


@pytest.fixture(
    params=[
        pytest.param((2, 1), id="2 workers", marks=pytest.mark.exhaustive),
        pytest.param((3, 1), id="3 workers"),
        pytest.param((2, 2), id="2x2 devices"),
        pytest.param((1, 4), id="1x4 devices", marks=pytest.mark.exhaustive),
    ]
)
def layout(request):
    """Workers, and devices a worker."""
    return request.param
