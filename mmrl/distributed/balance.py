"""Evens out the ranks' tokens by moving whole groups between them, as few as it takes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from mmrl.distributed.cluster import Cluster

_Item = TypeVar("_Item")
_GOOD_ENOUGH = 1.03  # the highest load, as a multiple of the mean, at which balancing stops


class Move(NamedTuple):
    """One item's way from the rank that has it to the rank that is to train on it."""

    source: int
    number: int  # the item's index among the source's items
    destination: int


class _Origin(NamedTuple):
    """Identifies an item by where it was before balancing."""

    rank: int
    number: int


class _Trade(NamedTuple):
    """The busiest rank gives one item to `partner`, and may take one in return."""

    partner: int
    outgoing: _Origin
    incoming: _Origin | None


def balanced(cluster: Cluster, items: Sequence[_Item], cost: Callable[[_Item], int]) -> list[_Item]:
    """Returns this rank's items after the ranks have traded some to even out their total cost."""
    if cluster.size == 1:
        return list(items)
    costs_by_rank = cluster.all_gather([cost(item) for item in items])
    kept = dict(enumerate(items))
    received = []
    for move in plan(costs_by_rank):
        outgoing = kept.pop(move.number) if move.source == cluster.rank else None
        incoming = cluster.send(outgoing, move.source, move.destination)
        if incoming is not None:
            received.append(incoming)
    return [*kept.values(), *received]


def plan(costs: Sequence[Sequence[int]]) -> list[Move]:
    """Returns the moves that even out the loads, where `costs[rank][number]` is an item's cost.

    It is greedy: the busiest rank makes its best trade, until the loads are close or no trade helps.
    """
    holdings: list[dict[_Origin, int]] = []  # for each rank, the cost of each item that it holds
    for rank, rank_costs in enumerate(costs):
        holdings.append({_Origin(rank, number): cost for number, cost in enumerate(rank_costs) if cost})

    loads = [sum(holding.values()) for holding in holdings]
    while max(loads) > _GOOD_ENOUGH * sum(loads) / len(loads):
        busiest = loads.index(max(loads))
        trade = _best_trade(holdings, loads, busiest)
        if trade is None:
            break
        holdings[trade.partner][trade.outgoing] = holdings[busiest].pop(trade.outgoing)
        if trade.incoming is not None:
            holdings[busiest][trade.incoming] = holdings[trade.partner].pop(trade.incoming)
        loads = [sum(holding.values()) for holding in holdings]

    moves = []
    for rank, holding in enumerate(holdings):
        for origin in holding:
            if origin.rank != rank:
                moves.append(Move(source=origin.rank, number=origin.number, destination=rank))
    return moves


def _best_trade(holdings: Sequence[dict[_Origin, int]], loads: Sequence[int], busiest: int) -> _Trade | None:
    """Returns the trade that leaves the busier of its two ranks with the least load, or None if no trade helps."""
    best_trade = None
    best_peak = loads[busiest]
    for outgoing, outgoing_cost in holdings[busiest].items():
        for partner, holding in enumerate(holdings):
            offers: list[tuple[_Origin | None, int]] = [(None, 0), *holding.items()]  # nothing, or one of its items
            for incoming, incoming_cost in offers:
                shifted = outgoing_cost - incoming_cost
                peak = max(loads[busiest] - shifted, loads[partner] + shifted)
                if peak < best_peak:
                    best_trade = _Trade(partner, outgoing, incoming)
                    best_peak = peak
    return best_trade
