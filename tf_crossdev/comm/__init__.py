"""Collectives among workers: the ProcessGroup, its Communicator, the engines, compression."""
