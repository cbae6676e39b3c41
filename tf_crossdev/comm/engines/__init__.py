"""The engines: implementations of Communicator over shared memory and networks."""
