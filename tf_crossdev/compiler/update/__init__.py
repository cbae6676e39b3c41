"""Optimizer updates that are fused into one op, and divided among the workers of a host."""
