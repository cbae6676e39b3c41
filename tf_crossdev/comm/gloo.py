"""The engine between hosts that needs no launcher: Gloo, from a native kernel."""

import ctypes

from tf_crossdev.comm.native import NativeCommunicator
from tf_crossdev.comm.party import Party

_ADDRESS_BYTES = 256  # As in _native/gloo/library.cc.


def connect(party: Party) -> "GlooCommunicator | None":
    """All workers call it, but only the party's members get a Communicator."""
    if party.rank is None:
        party.share("gloo", None)
        return None
    return GlooCommunicator(party, party.rank)


class GlooCommunicator(NativeCommunicator):
    engine = "gloo"

    def __init__(self, party: Party, rank: int) -> None:
        super().__init__("gloo", rank, party.names)
        own = ctypes.create_string_buffer(self.size * _ADDRESS_BYTES)
        self._open(self._native.crossdev_open_gloo, party.own_host.encode(), own)
        try:
            for_me = slice(rank * _ADDRESS_BYTES, (rank + 1) * _ADDRESS_BYTES)
            theirs = [bytes.fromhex(text)[for_me] for text in party.share("gloo", own.raw.hex())]
            self._check(self._native.crossdev_connect_gloo(self._id, b"".join(theirs)))
        except BaseException:
            self.close()
            raise
