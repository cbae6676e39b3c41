"""Starts worker processes, and looks after them. Nothing here imports TensorFlow."""
