"""The strategy's variables, replicas, consistency checks and saving. Nothing imports Keras."""
