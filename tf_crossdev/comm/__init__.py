"""The Communicator and its engines."""
