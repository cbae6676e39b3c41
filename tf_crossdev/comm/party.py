"""The workers that an engine between hosts joins: one for each host, or all."""

from collections.abc import Sequence
from typing import Any

from tf_crossdev.cluster.control import Channel


class Party:
    def __init__(self, channel: Channel, members: Sequence[int]) -> None:
        self._channel, self._members = channel, members
        self.cluster, self.own_host = channel.cluster, channel.own_host
        self.names = [channel.names[member] for member in members]
        # This worker's place among the members, if it is one.
        self.rank = members.index(self.cluster.rank) if self.cluster.rank in members else None

    def share(self, topic: str, value: Any) -> list[Any]:
        """What each member has to say. Workers that are no members must call it too."""
        values = self._channel.share(topic, value)
        return [values[member] for member in self._members]
