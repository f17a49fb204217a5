"""Did each collective deliver what the ranks gave it? This needs no second run."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

from minitrain.recording.entries import Collective, Recording
from minitrain.recording.fingerprint import Fingerprint


@dataclass(frozen=True)
class WrongDelivery:
    call: Collective
    source: int | None  # None for a sum.
    found: Fingerprint
    terms: dict[int, Fingerprint]  # What it should be the sum of, by rank.


def wrong_deliveries(recording: Recording) -> list[WrongDelivery]:
    """What is only moved must arrive bit for bit. A sum must be right up to the rounding of its type."""
    under_way: dict[tuple[str, int, int], deque[Fingerprint]] = defaultdict(deque)
    for call in recording.collectives:
        for destination, given in call.gave.items():
            under_way[call.group, call.rank, destination].append(given)

    wrong = []
    for call in recording.collectives:
        sources = call.gave if call.op else call.got
        queues = {rank: under_way[call.group, rank, call.rank] for rank in sources}
        terms = {rank: queue.popleft() for rank, queue in queues.items() if queue}
        if not call.op:
            for rank, given in terms.items():
                if call.got[rank].bits != given.bits:
                    wrong.append(WrongDelivery(call, rank, call.got[rank], {rank: given}))
        elif call.op == "sum":
            result = call.got[call.rank]
            size = result.norm + sum(term.norm for term in terms.values())
            # The projections are sums in float64 themselves, and have some rounding of their own.
            rounding = (2 * len(terms) * call.epsilon + 1e-13) * size
            if math.isfinite(size) and result.distance(sum(terms.values(), Fingerprint())) > rounding:
                wrong.append(WrongDelivery(call, None, result, terms))
    return sorted(wrong, key=lambda each: each.call.step)
