"""Makes Keras objects that were created under the strategy's scope compute as in one process."""
