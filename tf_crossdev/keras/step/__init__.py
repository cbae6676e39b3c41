"""The plan of a step, and its state. Imports no adapter and no loop."""
