"""Makes Keras objects that were created under our scope compute what one process would."""
