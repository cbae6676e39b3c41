import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("TF_CONFIG", None)

import hypothesis
import pytest

pytest.register_assert_rewrite(
    "tests.workers", "tests.keras.parity", "tests.cross_device.contract", "tests.comm.conformance"
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection():
    from tests import workers

    workers.warm_up()
    workers.configure_tensorflow()


@pytest.fixture
def hosts():
    from tests.hosts import Hosts

    with Hosts(3).made() as made:
        yield made
