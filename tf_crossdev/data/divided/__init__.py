"""The kinds of input of which each worker loads only a part of every global batch."""
