"""The engines: implementations of Communicator over shared memory and networks.

A network engine is a module with a function `connect`, named in `cluster.spec.ENGINES`.
"""
