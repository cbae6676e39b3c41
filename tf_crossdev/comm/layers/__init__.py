"""Communicators over other Communicators."""
