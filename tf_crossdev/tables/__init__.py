"""Tables of rows by id, for `ShardedEmbedding` and for the KVStore's sparse and sharded keys."""
