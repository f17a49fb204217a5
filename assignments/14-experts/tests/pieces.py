import numpy as np

from harness.checks import expect, expect_close, random, remember


def check_exchange(comm, lengths, row=(3,), dtype=np.float32):
    """Rank s has lengths[s][r] rows for rank r."""

    def piece(source, to):
        return (100 * random("piece", source, to).random((lengths[source][to], *row))).astype(dtype)

    pieces, before = [piece(comm.rank, to) for to in range(comm.size)], comm.bytes_sent
    got = comm.all_to_all_unequal(pieces)
    expect(
        isinstance(got, list) and len(got) == comm.size,
        "The result must be a list with a piece from each rank.",
    )
    for source, array in enumerate(got):
        rule = remember("a rank receives as many rows as the sender has for it, which only the sender knows.")
        expect_close(f"The piece from rank {source}", array, piece(source, comm.rank), rule)
        expect(array.dtype == dtype, f"The piece from rank {source} is {array.dtype}, not {np.dtype(dtype)}.")
    is_shared = np.shares_memory(got[comm.rank], pieces[comm.rank])
    expect(
        not is_shared, "The rank's own piece is the very array that it gave.", remember("it must be a copy.")
    )
    sent, want = comm.bytes_sent - before, sum(p.nbytes for to, p in enumerate(pieces) if to != comm.rank)
    likely = (
        "the pieces are padded, a rank sends to itself, or the lengths are sent outside `as_bookkeeping`."
    )
    likely = likely if sent > want else "rows are sent inside `as_bookkeeping`."
    expect(sent == want, f"The rank sent {sent:,} bytes, but has {want:,} for the others.", likely)
