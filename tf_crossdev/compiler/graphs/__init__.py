"""Reads traced TensorFlow graphs. It knows neither workers nor Keras."""
