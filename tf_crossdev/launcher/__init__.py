"""Starts and supervises workers, for a script or for a function. It loads without TensorFlow."""
