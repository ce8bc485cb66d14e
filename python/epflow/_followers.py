"""The rebalancers whose layers step on a group, which its deadline, abort and reset must reach."""

import array
import weakref
from typing import Protocol

from ._step_gather import GroupLike, allgather


class Follower(Protocol):
    # Positive, and the same on all ranks.
    identity: int

    def follows(self, group: object) -> bool: ...
    def set_timeout(self, seconds: float) -> None: ...
    def abort(self) -> None: ...
    def reset(self) -> None: ...


# Weak, since a group may outlive its layers.
_all: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()


def register(follower: Follower) -> None:
    _all[id(follower)] = follower


def followers_of(group: object) -> list[Follower]:
    """Safe from any thread."""
    alive = (reference() for reference in _all.valuerefs())
    return [each for each in alive if each is not None and each.follows(group)]


def reset_followers(group: GroupLike) -> None:
    """Collective, once the group's steps work again.

    Ranks free a dropped layer at different times, so they first agree on which ones all still have.
    """
    left = sorted(followers_of(group), key=lambda follower: follower.identity)
    masked = group.masked_ranks()
    while True:
        mine = array.array("q", [left[0].identity if left else 0])
        gathered = array.array("q", allgather(group, "list the rebalancers", mine.tobytes()))
        firsts = [first for rank, first in enumerate(gathered) if rank not in masked]
        if not all(firsts):
            return
        if mine[0] == min(firsts):
            follower = left.pop(0)
            if mine[0] == max(firsts):
                follower.reset()
