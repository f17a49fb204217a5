from bench import DEEP, build, examples, in_both_precisions
from gradient_checks import check_gradient
from memory_checks import one_step, watching_memory

from harness.checks import on_ranks

KEPT = {
    "__init__": "whole layers are kept, or a shard is a slice of one, which keeps all of it alive.",
    "logits": "gathered weights are kept in an attribute.",
    "accumulate": "gathered weights or whole gradients are kept, or a shard is a slice of one.",
    "update": "Adam's means are whole, or there is a fifth array beside the weights, the gradient and those two.",
}
PEAKS = {
    "__init__": "all layers were drawn before any was cut. Take them from the iterator one at a time.",
    "logits": "several layers are gathered at once. Free each before the next.",
    "accumulate": "forward keeps the gathered weights for backward, or whole gradients wait to be reduced.",
    "update": "the whole gradient is gathered, or Adam makes temporaries for all layers' shards at once.",
}


@on_ranks(2, 4)
def test_four_shards_between_calls_and_a_few_layers_more_during_them(comm):
    check_gradient(comm, [[1] * comm.size])  # Saving memory counts only if the values are right.

    def measure(dtype):
        with watching_memory(comm, DEEP, dtype, KEPT, PEAKS) as check:
            model = build(comm, DEEP, dtype)
            check("__init__")
            model.logits(examples(1, comm.rank, widths=DEEP, dtype=dtype)[0])
            check("logits")
            for _ in range(2):
                one_step(comm, model, DEEP, dtype, check)

    in_both_precisions(measure)
