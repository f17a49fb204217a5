import numpy as np
from bench import build, examples, in_both_precisions, start
from gradient_checks import check_gradient
from memory_checks import check_is_sharded, one_step

from harness.checks import expect, on_ranks

WIDTHS = (30, 61, 67, 59, 61, 7)
PASSES = {"logits": 1, "accumulate": 3, "update": 0}
LIKELY = {
    "logits": "a layer is gathered twice, or more than its weights are.",
    "accumulate": "an all-reduce, which costs two passes, where a reduce-scatter would do; or a needless gather.",
    "update": "weights or gradients are sent. Adam works on shards, and the norm needs one number per rank.",
}


@on_ranks(2, 3)
def test_one_pass_for_logits_three_for_a_round_and_none_for_an_update(comm):
    check_gradient(comm, [[1] * comm.size])  # Sending little counts only if the values are right,
    check_is_sharded(comm)  # and if the model is not simply kept whole.

    def measure(dtype):
        model, count = build(comm, WIDTHS, dtype), sum(array.size for array in start(WIDTHS))
        one_pass = count * np.dtype(dtype).itemsize * (comm.size - 1) / comm.size

        def check(call):
            passes = comm.bytes_sent / one_pass
            calls = ", ".join(f"{traffic.calls} × {name}" for name, traffic in comm.traffic.items())
            problem = f"{call} sent {passes:.2f} passes, but may send {PASSES[call]}. It called {calls}."
            expect(
                passes < PASSES[call] + 0.03, problem, LIKELY[call]
            )  # The rest is padding and single numbers.
            problem = f"{call} sent only {passes:.2f} passes through `comm`, too few for a sharded model."
            expect(passes >= PASSES[call] / 2, problem)
            comm.traffic.clear()

        comm.traffic.clear()
        model.logits(examples(2, comm.rank, widths=WIDTHS, dtype=dtype)[0])
        check("logits")
        one_step(comm, model, WIDTHS, dtype, check)

    in_both_precisions(measure)
