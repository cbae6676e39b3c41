"""Runs a script alone and on several workers, and compares the two step by step."""
