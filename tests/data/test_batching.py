import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitrain.data.batching import global_batch, micro_batches, steps_per_epoch


@given(st.integers(1, 50), st.integers(1, 9), st.integers(1, 5), st.integers(1, 3))
def test_micro_batch_k_goes_to_replica_k_mod_n(count, size, replicas, group):
    batch = np.arange(count) * 7
    by_rank = [micro_batches(batch, size, rank, replicas * group, group) for rank in range(replicas * group)]
    for rank, rounds in enumerate(by_rank):
        assert len(rounds) == -(-count // (size * replicas))
        for number, indices in enumerate(rounds):
            k = number * replicas + rank // group
            assert indices.tolist() == batch[k * size : (k + 1) * size].tolist()


def test_a_model_parallel_size_must_divide_the_ranks():
    with pytest.raises(ValueError, match="groups of 3"):
        micro_batches(np.arange(4), 1, 0, 4, 3)


def test_each_epoch_visits_every_example_once_in_a_new_order():
    assert (steps_per_epoch(23, 5, False), steps_per_epoch(23, 5, True)) == (5, 4)
    first, second = (
        np.concatenate([global_batch(s, 23, 5) for s in steps]) for steps in (range(1, 6), range(6, 11))
    )
    assert sorted(first) == sorted(second) == list(range(23))
    assert first.tolist() != second.tolist()
    assert global_batch(5, 23, 5, shuffle=False).tolist() == [20, 21, 22]
    assert global_batch(5, 23, 5, shuffle=False, drop_last=True).tolist() == [0, 1, 2, 3, 4]
