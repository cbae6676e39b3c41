"""What `ShardedEmbedding` needs of Keras: first values, training and files."""
