"""Turns a traced step into one worker's program: its collectives and its fused update."""
