"""Calls a function on new workers. The caller need not load TensorFlow for that."""
