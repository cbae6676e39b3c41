"""Turns a step that was traced as one process into one worker's program.

`program.py` is the entry. It knows graphs and the Communicator, and no Keras.
"""
