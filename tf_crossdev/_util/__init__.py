"""Helpers that know nothing of workers: files, tensors, logging, patching, private TensorFlow."""
