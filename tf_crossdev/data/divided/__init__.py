"""The kinds of input of which each worker loads only a part of every global batch.

`tf_data/` decides which stages of a pipeline can be divided.
"""
