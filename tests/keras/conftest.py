import pytest

from tests.keras.parity import LAYOUTS


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def layout(request):
    """Workers, and devices a worker."""
    return request.param
