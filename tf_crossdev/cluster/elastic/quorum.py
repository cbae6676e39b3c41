"""The rule by which at most one side of a split network goes on."""

from collections.abc import Collection, Hashable, Sequence


def has_quorum(
    roster: Sequence[Hashable], present: Collection[Hashable], gone: Collection[Hashable]
) -> bool:
    """Whether those `present` may act for the roster, which is in rank order.

    The `gone` are known to do nothing any more. Of the rest, they must be the majority, or the half
    that has the lowest rank. Two sides cannot both be that, whichever deaths each knows of.
    """
    votes = [member in present for member in roster if member not in gone]
    return bool(votes) and 2 * sum(votes) + votes[0] > len(votes)
