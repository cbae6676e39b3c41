import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Its default depends on the processor.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("TF_CONFIG", None)
os.environ.pop("TF_CROSSDEV_JOB", None)

import hypothesis
import pytest

pytest.register_assert_rewrite(
    "tests.workers", "tests.keras.parity", "tests.cross_device.contract", "tests.comm.conformance"
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_configuration = tempfile.TemporaryDirectory(prefix="tf-crossdev-tests-")  # For the key file.
os.environ["XDG_CONFIG_HOME"] = _configuration.name


def pytest_collection():
    from tests import workers

    workers.warm_up()
    workers.configure_tensorflow()


@pytest.fixture
def hosts():
    from tests.hosts import Hosts

    with Hosts(3).made() as made:
        yield made
