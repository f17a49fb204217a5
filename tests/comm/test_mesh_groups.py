"""The context and expert groups of a mesh, and the collectives that they use."""

import numpy as np
import pytest

from minitrain import Communicator
from minitrain.comm.mesh import Mesh
from tests.ranks import on_ranks


def piece(source, destination):
    return np.full(((source + 2 * destination) % 3, 2), 10 * source + destination, np.float32)


def term(rank):
    return np.random.default_rng(rank).standard_normal(64).astype(np.float32)


def everything(world):
    def members(mesh):
        groups = {name: group for name, group in vars(mesh).items() if name != "world"}
        return {name: group.all_gather_objects(world.rank) for name, group in groups.items()}

    mesh, counted = Mesh(world, cp_size=2, ep_size=2), world.with_own_counters()
    return {
        "cp 2, ep 2": members(mesh),
        "tp 2, cp 2": members(Mesh(world, 2, cp_size=2)),
        "pieces": counted.all_to_all_unequal([piece(world.rank, rank) for rank in range(world.size)]),
        "bytes": counted.bytes_sent,
        "shifted": world.shift(term(world.rank)),
        "sums": [group.all_reduce(term(world.rank)) for group in (world, mesh.sharding)],
    }


def test_context_and_expert_groups_subdivide_the_ranks_that_hold_the_same_weights():
    found = on_ranks(4, everything)[1]
    assert found["cp 2, ep 2"] == {
        "data": [1, 3],
        "pipeline": [1],
        "tensor": [1],
        "context": [0, 1],
        "sharding": [0, 1, 2, 3],
        "experts": [1, 3],
        "expert_replicas": [0, 1],
    }
    assert (found["tp 2, cp 2"]["tensor"], found["tp 2, cp 2"]["context"]) == ([0, 1], [1, 3])


def test_unequal_and_empty_pieces_arrive_and_only_their_rows_are_counted():
    for rank, found in enumerate(on_ranks(4, everything)):
        for source, received in enumerate(found["pieces"]):
            np.testing.assert_array_equal(received, piece(source, rank), strict=True)
        assert found["bytes"] == sum(piece(rank, other).nbytes for other in range(4) if other != rank)


def test_a_shift_brings_the_previous_ranks_array():
    for rank, found in enumerate(on_ranks(4, everything)):
        np.testing.assert_array_equal(found["shifted"], term((rank - 1) % 4))


def test_a_replicas_context_ranks_are_added_first():
    in_turn, in_pairs = on_ranks(4, everything)[0]["sums"]
    np.testing.assert_array_equal(in_turn, term(0) + term(1) + term(2) + term(3))
    np.testing.assert_array_equal(in_pairs, (term(0) + term(1)) + (term(2) + term(3)))
    assert not np.array_equal(in_turn, in_pairs)


def test_pieces_must_be_one_per_rank():
    with pytest.raises(ValueError, match="one per rank"):
        Communicator().all_to_all_unequal([np.zeros(2), np.zeros(2)])
