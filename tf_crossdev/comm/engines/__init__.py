"""Communicators that move tensors themselves."""
