"""`ShardedEmbedding`, and how Keras initializes, trains and saves its table."""
