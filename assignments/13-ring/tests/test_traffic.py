import numpy as np
from plain import Case
from rings import check_ring

from harness.checks import expect, on_ranks


@on_ranks(2, 4)
def test_bytes_sent_and_held(comm):
    blocks, case = 8, Case(32, heads=4, kv_heads=1, dtype=np.float32)
    block, own = 2 * case.k.nbytes // blocks, blocks // comm.size
    for direction, hops, room in ("forward", blocks - 1, own + 1), ("backward", 2 * blocks - 1, 2 * own + 2):
        before = comm.bytes_sent
        held = check_ring(comm, blocks, case, direction, "").most_held / block
        sent = (comm.bytes_sent - before) / block
        likely = "more than one block leaves the rank in a turn, or something travels that need not."
        if sent == hops + 1:
            likely = "the keys and values make one more hop after their last use."
        problem = (
            f"With K = {blocks}, {direction} sent {sent:g} blocks of keys and values, and may send {hops}."
        )
        expect(sent <= hops, problem, likely)
        problem = f"In {direction}, the rank held {held:g} blocks that it had received, and may hold {room}."
        expect(
            held <= room, problem, "visitors are kept after they have moved on, so the rank saves no memory."
        )
