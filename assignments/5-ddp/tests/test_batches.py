import numpy as np
import pytest

from harness.checks import expect_close, random, remember, seed
from minitrain.data.batching import epoch_order, global_batch, steps_per_epoch


def test_a_partial_batch_is_a_step_unless_it_is_dropped():
    for arguments, want in {(10, 4, False): 3, (10, 4, True): 2, (12, 4, False): 3, (3, 4, True): 0}.items():
        likely = remember("round up to keep the partial batch, and down to drop it.")
        expect_close(f"steps_per_epoch{arguments}", steps_per_epoch(*arguments), want, likely)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_steps_walk_through_each_epochs_order(drop_last, shuffle):
    examples, step = 15 + int(random("examples").integers(1, 5)), 0
    for epoch in range(3):
        order = epoch_order(examples, epoch, seed(), shuffle)
        for want in np.split(order, [5, 10, 15])[: 3 if drop_last else 4]:
            step += 1
            batch = global_batch(step, examples, 5, seed=seed(), shuffle=shuffle, drop_last=drop_last)
            likely = remember(
                f"steps count from 1, and this one is in epoch {epoch}, which has an order of its own."
            )
            expect_close(f"The batch of step {step} ({examples} examples, 5 per batch)", batch, want, likely)
