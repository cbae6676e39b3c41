"""Analyses and rewrites `tf.data` pipelines, to align the workers and to divide the work."""
