"""What the fork server imports. Nothing here may start TensorFlow's runtime."""

import gc

import keras  # noqa: F401
import pytest  # noqa: F401

gc.freeze()  # Keeps each worker's collector from copying all these pages.
