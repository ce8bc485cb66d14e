"""Which links are measured first, and the least time that their rates allow a round trip."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .workload import ROW_BYTES

SAME_RANK, SAME_NODE, BETWEEN_NODES = "same_rank", "same_node", "between_nodes"


def kind_of(source: int, destination: int, nodes: list[int]) -> str:
    if source == destination:
        return SAME_RANK
    return SAME_NODE if nodes[source] == nodes[destination] else BETWEEN_NODES


def pairs_in_order(nodes: list[int]) -> Iterator[tuple[int, int]]:
    """Every (source, destination) once.

    Time may run out on a large cluster. So each rank's link to the next node and that to its
    neighbour come first, which between them use every rank's network adapter and peer access.
    """
    ranks = len(nodes)
    members: list[list[int]] = [[] for _ in range(max(nodes) + 1)]
    for rank, node in enumerate(nodes):
        members[node].append(rank)
    first = {(0, 0): None}
    for rank, node in enumerate(nodes):
        own, following = members[node], members[(node + 1) % len(members)]
        local = own.index(rank)
        first[rank, following[local % len(following)]] = None
        first[rank, own[(local + 1) % len(own)]] = None
    yield from first
    for shift in range(ranks):
        pairs = ((rank, (rank + shift) % ranks) for rank in range(ranks))
        yield from (pair for pair in pairs if pair not in first)


def floor_seconds(
    rank: int, destinations: Tensor, nodes: list[int], rates: dict[str, float], relayed: bool
) -> float | None:
    """The time of this rank's rows, out and back, on its busiest kind of link.

    Args:
        destinations: [tokens, K], the rank of each choice.
        rates: The best bytes per second of each kind. If one is needed and absent, so is the floor.
        relayed: A token crosses to another node once, and not once for each of its ranks there.
    """

    def distinct(values: Tensor, counted: Tensor) -> int:
        ordered = torch.where(counted, values, -1).sort(1).values
        changes = ordered.diff(dim=1, prepend=ordered.new_full((len(ordered), 1), -1))
        return int(changes.count_nonzero())

    node_of = torch.tensor(nodes)[destinations]
    own, near = destinations == rank, node_of == nodes[rank]
    rows = {
        SAME_RANK: distinct(destinations, own),
        SAME_NODE: distinct(destinations, near & ~own),
        BETWEEN_NODES: distinct(node_of if relayed else destinations, ~near),
    }
    used = {kind: count for kind, count in rows.items() if count}
    if not used.keys() <= rates.keys():
        return None
    return max((2 * count * ROW_BYTES / rates[kind] for kind, count in used.items()), default=0.0)
