"""Evens out the ranks' tokens by moving whole groups, as few as it takes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from mmrl.distributed.cluster import Cluster

_Item = TypeVar("_Item")
_GOOD_ENOUGH = 1.03  # times the mean load


class Move(NamedTuple):
    source: int
    number: int  # among the source's items
    destination: int


def balanced(cluster: Cluster, items: Sequence[_Item], cost: Callable[[_Item], int]) -> list[_Item]:
    if cluster.size == 1:
        return list(items)
    kept, received = dict(enumerate(items)), []
    for move in plan(cluster.all_gather(list(map(cost, items)))):
        leaving = kept.pop(move.number) if move.source == cluster.rank else None
        if (arrived := cluster.send(leaving, move.source, move.destination)) is not None:
            received.append(arrived)
    return [*kept.values(), *received]


def plan(costs: Sequence[Sequence[int]]) -> list[Move]:
    """Again and again, the busiest rank gives an item to another rank, or swaps one with it."""
    held = [{(rank, number): cost for number, cost in enumerate(own) if cost} for rank, own in enumerate(costs)]
    loads = [sum(own) for own in costs]
    while max(loads) > _GOOD_ENOUGH * sum(loads) / len(loads):
        busiest = loads.index(max(loads))
        trades = (
            (max(loads[busiest] - cost + back, loads[rank] + cost - back), rank, given, taken)
            for given, cost in held[busiest].items()
            for rank in range(len(loads))
            for taken, back in [(None, 0), *held[rank].items()]
        )
        peak, rank, given, taken = min(trades, key=lambda trade: trade[0])
        if peak >= loads[busiest]:
            break
        held[rank][given] = held[busiest].pop(given)
        if taken:
            held[busiest][taken] = held[rank].pop(taken)
        loads = [sum(own.values()) for own in held]
    return [Move(*item, rank) for rank, own in enumerate(held) for item in own if item[0] != rank]
