"""One file for each kind of Keras object that acts differently under our strategy.

A compiled step needs only the update and the options. The rest serves loops on `strategy.run`.
"""
