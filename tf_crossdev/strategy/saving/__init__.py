"""Saving and loading on several workers: which one writes, and when the others may go on."""
