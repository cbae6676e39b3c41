"""What the fork server imports. Nothing here may start TensorFlow's runtime."""

import gc

import keras  # noqa: F401
import pytest  # noqa: F401

import tf_crossdev.keras.loop.models
import tf_crossdev.multi_worker  # noqa: F401

gc.freeze()  # Keeps each worker's collector from copying all these pages.
