"""Runs a script or a function that was written for one process as one worker of a job.

Nothing here loads TensorFlow, Keras or NumPy before the script does, which may first set their
environment variables.
"""
