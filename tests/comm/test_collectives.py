"""Values and byte counts of every collective in every variant, with different data on each rank."""

from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from minitrain import Communicator
from tests.ranks import on_ranks

VARIANTS = ("ordered", "ring", "mpi")
pytestmark = [pytest.mark.parametrize("ranks", [1, 3, 4]), pytest.mark.parametrize("variant", VARIANTS)]


def values(rank, shape=(12, 5), dtype=np.float64):
    return np.random.default_rng(rank).standard_normal(shape).astype(dtype)


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return "accepted"


def exercise(comm):
    x, last = values(comm.rank), comm.size - 1
    out = {"reduce_scatter": comm.reduce_scatter(x), "all_reduce": comm.all_reduce(x)}
    out["all_gather"] = comm.all_gather(out["reduce_scatter"])
    out["all_to_all"] = comm.all_to_all(x)
    out["broadcast"] = comm.broadcast(x.copy(), root=last)
    comm.barrier()
    out["traffic"] = {name: vars(traffic).copy() for name, traffic in comm.traffic.items()}

    out["sizes"] = [comm.all_reduce(values(comm.rank, size)) for size in (0, 1, 7, 100_003)]
    out["max"] = comm.all_reduce(x, op="max")
    out["transposed"] = comm.all_reduce(x.T)
    out["strided"] = comm.all_gather(x[:, ::2])
    out["in place"] = comm.all_reduce(own := x.copy(), out=own)
    flat = x.flatten()
    out["own piece"] = comm.reduce_scatter(flat, out=flat.reshape(comm.size, -1)[comm.rank])
    out["accumulated"] = comm.reduce_scatter(x, out=np.ones(x.size // comm.size), accumulate=True)
    out["halves"] = [comm.all_reduce(np.full(5, comm.rank + 1, t)) for t in (np.float16, ml_dtypes.bfloat16)]
    out["objects"] = comm.all_gather_objects("x" * comm.rank)
    out["refusals"] = [refusal(lambda: comm.all_reduce(x, out=np.empty((5, 12)).T))]
    out["refusals"] += [refusal(lambda: comm.all_reduce(x, out=np.empty((12, 5), np.float32)))]
    part = comm.split(comm.rank % 2, key=-comm.rank)
    out["split"] = part.all_gather(np.array([comm.rank])).tolist()
    if comm.rank == 0 and last:
        comm.send(x.T, last)
    elif last and comm.rank == last:
        out["received"] = comm.receive(np.empty((5, 12)), 0)
    out["untouched"] = (x == values(comm.rank)).all()
    return out


def exercise_all(world):
    return {variant: exercise(Communicator(variant)) for variant in VARIANTS}


@pytest.fixture
def results(ranks, variant):
    return [result[variant] for result in on_ranks(ranks, exercise_all)]


def test_sums(results, ranks, variant):
    same = np.testing.assert_array_equal if variant == "ordered" else np.testing.assert_allclose
    inputs = [values(rank) for rank in range(ranks)]
    total = reduce(np.add, inputs)
    for rank, out in enumerate(results):
        same(out["all_reduce"], total)
        same(out["in place"], total)
        same(out["transposed"], total.T)
        same(out["all_gather"], total.ravel())
        same(out["reduce_scatter"], total.reshape(ranks, -1)[rank])
        same(out["own piece"], total.reshape(ranks, -1)[rank])
        same(out["accumulated"], reduce(np.add, inputs, 1.0).reshape(ranks, -1)[rank])
        same(out["max"], np.max(inputs, axis=0))
        for result, size in zip(out["sizes"], (0, 1, 7, 100_003), strict=True):
            same(result, reduce(np.add, [values(r, size) for r in range(ranks)]))
        assert [half.tolist() for half in out["halves"]] == [[ranks * (ranks + 1) / 2] * 5] * 2


def test_moves(results, ranks):
    inputs = np.array([values(rank) for rank in range(ranks)])
    for rank, out in enumerate(results):
        np.testing.assert_array_equal(
            out["all_to_all"].ravel(), inputs.reshape(ranks, ranks, -1)[:, rank].ravel()
        )
        np.testing.assert_array_equal(out["broadcast"], inputs[-1])
        np.testing.assert_array_equal(out["strided"], inputs.reshape(-1, 5)[:, ::2])
        assert out["objects"] == ["x" * r for r in range(ranks)]
        assert out["split"] == list(range(rank % 2, ranks, 2))[::-1]
        assert out["untouched"]
        assert "C-contiguous" in out["refusals"][0] and "float32" in out["refusals"][1]
    if ranks > 1:
        np.testing.assert_array_equal(results[-1]["received"], inputs[0].T)


def test_counters(results, ranks):
    share = 480 * (ranks - 1) // ranks
    expected = {
        "reduce_scatter": share,
        "all_gather": share,
        "all_reduce": 2 * share,
        "all_to_all": share,
        "barrier": 0,
    }
    for out in results:
        assert {name: out["traffic"][name]["bytes_sent"] for name in expected} == expected
        assert all(traffic["calls"] == 1 and traffic["seconds"] > 0 for traffic in out["traffic"].values())
    assert sum(out["traffic"]["broadcast"]["bytes_sent"] for out in results) == 480 * (ranks - 1)
