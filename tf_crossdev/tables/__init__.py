"""Rows by id, each on one worker. Keras's layer and the KVStore both stand on this."""
