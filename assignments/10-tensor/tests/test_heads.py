from types import SimpleNamespace

import numpy as np
from splits import share

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.engine.splitting import keep_own_heads
from minitrain.parallel.slicing import Slicing, cut, joined

PARTS = "every slice needs its share of each part. This gives one slice all of Q, and another all of V."


def test_cut_and_joined():
    x = random("x").normal(size=(12, 2, 24)).astype(np.float32)
    for count, axis, parts in (1, -1, 1), (2, -1, 1), (3, 0, 1), (1, -1, 3), (2, -1, 3), (4, 2, 3), (3, 0, 2):
        how = f"{count} slices along axis {axis}, with parts={parts}"
        wanted = [share(x, SimpleNamespace(rank=rank, size=count), axis, parts) for rank in range(count)]
        slices = list(cut(x, count, axis, parts))
        expect(len(slices) == count, f"Asked for {how}, cut gave {len(slices)}.")
        for got, want, naive in zip(slices, wanted, np.split(x, count, axis), strict=True):
            expect_close(
                f"One of {how},",
                got,
                want,
                remember("a slice keeps the parts in order."),
                suspects={PARTS: naive},
            )
            expect(got.flags.c_contiguous, "A slice is not contiguous.", remember("np.split gives views."))
        whole, naive = joined(wanted, axis, parts), np.concatenate(wanted, axis)
        suspects = {"the slices were laid end to end, so the parts are mixed up.": naive}
        expect_close(f"The join of {how},", whole, x, remember("joined must undo cut."), suspects=suspects)
        expect(whole.dtype == slices[0].dtype == x.dtype, "cut or joined changed float32 to another type.")


def test_a_rank_computes_its_heads_of_the_whole_layer():
    qkv = random("qkv").normal(size=(2, 5, 3 * 24))
    for dropout, likely in {
        0.0: remember("a rank has H/T heads, however many slices there are."),
        0.3: remember(
            "dropout is keyed by a head's number in the whole layer, so the layer must know its first."
        ),
    }.items():
        whole, _ = nn.CausalAttention(12, dropout=dropout).forward(qkv, nn.Context())
        for slices, ranks in (2, 2), (4, 2), (6, 3), (4, 1):
            for rank in range(ranks):
                comm, layer = SimpleNamespace(rank=rank, size=ranks), nn.CausalAttention(12, dropout=dropout)
                keep_own_heads(layer, 12, Slicing(slices, ranks, comm))
                y, _ = layer.forward(share(qkv, comm, parts=3), nn.Context())
                what = f"With {slices} slices and dropout {dropout}, the attention of rank {rank} of {ranks}"
                expect_close(what, y, share(whole, comm), likely)
