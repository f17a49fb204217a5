import numpy as np
from dense import WIDTH, check_backward, mixture
from hosts import check_parallel
from pieces import check_exchange

from harness.checks import expect, expect_close, on_ranks, remember
from minitrain import nn
from minitrain.nn.experts import balance_slope


def test_no_tokens():
    with np.errstate(all="ignore"):
        slope = balance_slope(np.zeros(4, int), 2, 0.1)
    expect_close("The slope without tokens", slope, np.zeros(4), "it divides by zero.")
    layer, x = mixture(4, 2, 0.1), np.zeros((0, WIDTH))
    y, cache = layer.forward(x, nn.Context())
    expect(
        y.shape == layer.backward(x, cache).shape == x.shape, f"Without tokens, y and dx must be {x.shape}."
    )


def test_one_expert_all_experts_and_idle_experts():
    rule = remember("k may be 1 or E, and most experts may get no token.")
    for experts, active, shape in (3, 1, (5,)), (3, 3, (2, 2, 3)), (9, 2, (1,)):
        check_backward(mixture(experts, active, 0.3), shape, rule, weight=0.5)


@on_ranks(1, 4)
def test_empty_pieces_and_other_shapes(comm):
    lengths = np.triu(np.arange(1, comm.size**2 + 1).reshape(comm.size, -1))
    for row in (), (2, 3):
        check_exchange(comm, lengths, row, np.float16)
    check_exchange(comm, 0 * lengths)


@on_ranks(1, 4)
def test_ranks_that_send_or_get_nothing(comm):
    load = np.zeros((comm.size, 2 * comm.size), int)
    load[1:, 1], load[-1, -1] = 3, 2
    check_parallel(comm, load, 0 * load, load[::-1])
