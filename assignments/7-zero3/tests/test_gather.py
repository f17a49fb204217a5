import numpy as np

from harness.checks import expect, expect_close, on_ranks, remember
from minitrain.parallel.zero3 import Zero3
from stages import Bench


@on_ranks(2, 3, 4)
def test_unshard_attaches_the_current_weights_and_reshard_detaches_them(comm):
    bench = Bench(comm, Zero3)
    for step in (1, 2):
        bench.load(step)
        bench.stage.unshard()
        attached = [hasattr(parameter, "data") for parameter in bench.parameters]
        expect(all(attached), "After unshard the layers have no weights.", "the buffer was not attached.")
        expect_close(
            f"The layers' weights, end to end, in step {step},",
            np.concatenate([parameter.data.ravel() for parameter in bench.parameters]),
            bench.weights(step)[: bench.count],
            "the buffer does not hold every rank's shard in rank order.",
            suspects={"an earlier gather was reused after the update.": bench.weights(1)[: bench.count]},
        )
        bench.stage.reshard()
        attached = [hasattr(parameter, "data") for parameter in bench.parameters]
        expect(not any(attached), "After reshard the layers still have weights.", "they were not detached.")
        mine = bench.shard(bench.weights(step))
        expect_close(
            "`parameters` after reshard",
            bench.stage.parameters,
            mine,
            remember("the shard must stay as it is."),
        )
