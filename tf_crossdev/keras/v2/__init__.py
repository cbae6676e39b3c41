"""Distributes `fit`, `evaluate` and `predict` of Keras 2, the package `tf_keras`."""
