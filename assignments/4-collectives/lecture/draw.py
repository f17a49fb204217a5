"""Count the bytes of two all-reduces on real ranks: through rank 0, and round the ring."""

import numpy as np

from minitrain import launch
from minitrain.course.lectures import panels, save

SIZES, MB = (2, 3, 4, 6), 6  # The last is for the question, and not drawn.


def through_rank_0(comm, x):
    if comm.rank:
        comm.send(x, 0)
        comm.receive(x, 0)
        return
    for other in range(1, comm.size):
        x += comm.receive(np.empty_like(x), other)
    for other in range(1, comm.size):
        comm.send(x, other)


def measure(world):
    world.collectives, sent = "ring", {}
    for size in SIZES:
        comm = world.split(int(world.rank < size))
        for name, method in {"through rank 0": through_rank_0, "ring": type(comm).all_reduce}.items():
            before = comm.bytes_sent
            method(comm, np.ones(MB * 250_000, np.float32))
            sent[name, size] = (comm.bytes_sent - before) / 1e6
    return sent


ranks = launch(measure, max(SIZES))
figure, (each, busiest) = panels(
    f"MB sent by each of 4 ranks, for an array of {MB} MB", "MB sent by the busiest rank"
)
for shift, name in (-0.2, "through rank 0"), (0.2, "ring"):
    each.bar(np.arange(4) + shift, [sent[name, 4] for sent in ranks[:4]], 0.4, label=name)
    busiest.plot(SIZES[:-1], [ranks[0][name, size] for size in SIZES[:-1]], "o-")
each.set(xlabel="rank", xticks=range(4))
each.legend()
busiest.set(xlabel="ranks", xticks=SIZES[:-1], ylim=0)
naive, ring = ([sent[name, 6] for sent in ranks] for name in ("through rank 0", "ring"))
answer = f"""
Measured on 6 ranks, with an array of {MB} MB:

  through rank 0   the busiest rank sends {max(naive):.0f} MB; all ranks together {sum(naive):.0f} MB
  ring             the busiest rank sends {max(ring):.0f} MB; all ranks together {sum(ring):.0f} MB

The ring sends no less in all. It is faster because every link carries an equal part, at the same time.
"""
save(__file__, figure, answer)
