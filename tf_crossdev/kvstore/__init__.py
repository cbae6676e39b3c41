"""Push and pull by key, as with MXNet's KVStore."""

from tf_crossdev.kvstore.store import KVStore, create

__all__ = ["KVStore", "create"]
