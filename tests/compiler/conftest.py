import pytest
import tensorflow as tf


@pytest.fixture
def without_grappler():
    """It would take most of the time of a small graph."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
