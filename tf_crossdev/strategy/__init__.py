"""Variables, input and `run` for a group of workers. Nothing here knows Keras."""
