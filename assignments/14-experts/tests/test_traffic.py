import numpy as np
from hosts import WIDTH, check_parallel

from harness.checks import expect, on_ranks, random


@on_ranks(2, 3)
def test_rows_travel_there_and_back_in_each_pass(comm):
    load = random("load").integers(40, size=(comm.size, 2 * comm.size))
    between = load.reshape(comm.size, comm.size, 2).sum(axis=-1) * (1 - np.eye(comm.size, dtype=int))
    for dtype in np.float32, np.float16:
        before = comm.bytes_sent
        check_parallel(comm, load, dtype=dtype)
        rows = 2 * (between[comm.rank].sum() + between[:, comm.rank].sum()) * WIDTH * np.dtype(dtype).itemsize
        sent, counts = comm.bytes_sent - before, (comm.size - 1) * 2 * 8
        problem = f"In {np.dtype(dtype)} the rank sent {sent:,} bytes: the rows are {rows:,}, and the counts {counts}."
        likely = "the counts go to ranks that do not need them, or are sent again in backward."
        if sent > rows + 4 * comm.size * counts:
            likely = "rows travel padded, twice, or in a wider type than `to_experts` gives them."
        expect(sent <= rows + counts, problem, likely)
