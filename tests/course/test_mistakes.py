"""Typical mistakes each lose their task's points, with a message that names them."""

# ruff: noqa: E501

from collections import Counter

import pytest

from tests.course.solutions import PLAIN


def slip(number, function, right, wrong):
    """A plain solution with one fragment changed."""
    assert right in PLAIN[number][function]
    return PLAIN[number] | {function: PLAIN[number][function].replace(right, wrong)}


WHOLE_GRADIENT = """
whole = self.unit.whole_buffer("transient")
self.unit.attach_gradients(whole)
dx = self.unit.backward(dy, cache)
"""
GATHER = "link.send_receive(pieces[(r - h + 1) % n], (r + 1) % n, pieces[(r - h) % n], (r - 1) % n)"
SEND_FIRST = "link.send(pieces[(r - h + 1) % n], (r + 1) % n); link.receive(pieces[(r - h) % n], (r - 1) % n)"

# name: (assignment, task, function bodies, what the message must say)
# fmt: off
MISTAKES = {
    "no bias": (1, "linear_forward", {"Linear.forward": "return x @ self.weight.data, x"}, "bias was not added"),
    "gradient overwritten": (
        1, "linear_backward", slip(1, "Linear.backward", "weight.grad +=", "weight.grad[...] ="), "overwritten"),
    "no transpose": (1, "linear_backward", slip(1, "Linear.backward", "data.T", "data"), "missing transpose"),
    "weights cached": (
        1, "linear_backward",
        {"Linear.forward": "return x @ self.weight.data + self.bias.data, (x, self.weight.data.T)",
         "Linear.backward": "return dy @ cache[1]"},
        "cache keeps the weights"),
    "mask from dy": (1, "relu", slip(1, "ReLU.backward", "cache > 0", "dy > 0"), "mask must come from the forward"),
    "gradient of the mean": (
        1, "cross_entropy", slip(1, "cross_entropy", "np.exp(logs) - onehot", "(np.exp(logs) - onehot) / len(logs)"),
        "gradient of the mean"),
    "softmax overflows": (
        1, "cross_entropy", {"log_softmax": "return x - np.log(np.exp(x).sum(-1, keepdims=True))"}, "overflowed"),
    "backward runs forwards": (1, "sequential", slip(1, "Sequential.backward", "[::-1]", ""), "last layer to the first"),

    "kernel flipped": (2, "conv_forward", slip(2, "Conv2d.forward", "W[i, j,", "W[-1 - i, -1 - j,"), "was flipped"),
    "stride ignored": (2, "conv_forward", slip(2, "Conv2d.forward", "r * s + i", "r + i"), "the stride (2)"),
    "windows overwrite": (
        2, "conv_backward", slip(2, "Conv2d.backward", "dpadded[window] +=", "dpadded[window] ="), "overwrite each"),
    "ties counted twice": (
        2, "max_pool", slip(2, "MaxPool2d.backward", "np.arange(k * k).reshape(k, k) == x[at].argmax()",
                            "x[at] == x[at].max()"), "every tied pixel"),
    "statistics as constants": (
        2, "batchnorm", slip(2, "BatchNorm.backward", "dy = dy - dy.mean", "_ = dy - dy.mean"), "μ and σ depend on x"),
    "unbiased variance": (2, "batchnorm", slip(2, "BatchNorm.forward", "var(axes)", "var(axes, ddof=1)"), "m − 1"),
    "shortcut has no gradient": (
        2, "residual", {"Residual.backward": "return self.branch.backward(dy, cache[0])"}, "both paths"),

    "weights rebound": (3, "sgd", {"SGD.update": "weights = weights - lr * gradient"}, "did not change the caller's"),
    "no bias correction": (3, "adam", slip(3, "Adam.update", "self.bias_correction", "False"), "no bias correction"),
    "eps under the root": (
        3, "adam", slip(3, "Adam.update", "(v**0.5 + self.eps)", "(v + self.eps) ** 0.5"), "eps is added after"),
    "decay as L2": (
        3, "adamw",
        {"AdamW.update": "gradient = gradient + self.weight_decay * weights\n"
                         "super().update(weights, gradient, state, lr=lr, count=count, decay=decay)"},
        "added to the gradient"),
    "cosine swings back": (
        3, "schedules", {"cosine": "return lr * (1 + math.cos(math.pi * t / total)) / 2"}, "must stay flat"),
    "clipping scales up": (3, "clipping", {"clip_factor": "return max_norm / norm"}, "scaled up"),
    "scale has no floor": (
        3, "loss_scale", {"LossScale.update": "self.value *= 1 if finite else 0.5"}, "stops at 1"),

    "root ignored": (
        4, "broadcast",
        {"broadcast": "if link.rank:\n    link.receive(x, link.rank - 1)\n"
                      "if link.rank + 1 < link.size:\n    link.send(x, link.rank + 1)"},
        "not always rank 0"),
    "everyone sends first": (4, "all_gather", slip(4, "all_gather", GATHER, SEND_FIRST), "deadlock"),
    "a hop too few": (4, "all_gather", slip(4, "all_gather", "range(1, n)", "range(1, min(n, 2))"), "hop is missing"),
    "input clobbered": (4, "reduce_scatter", slip(4, "reduce_scatter", "x.copy()", "x"), "inside the caller's x"),
    "always adds": (
        4, "reduce_scatter", slip(4, "reduce_scatter", "combine(mine, theirs)", "mine + theirs"), "calling `combine`"),
    "library's all-reduce": (
        4, "traffic", {"all_reduce": "link.mpi_comm.Allreduce(x.copy(), out)"}, "called MPI's Allreduce"),

    "partial batch lost": (5, "batches", {"steps_per_epoch": "return examples // batch_size"}, "round up"),
    "unequal rounds": (
        5, "dealing",
        {"micro_batches": "m = micro_batch_size\nreturn [batch[i : i + m] for i in range(rank * m, len(batch), size * m)]"},
        "same number of rounds"),
    "no reduction": (5, "reduce", {"DDP.before_update": "pass"}, "rank's own gradient"),
    "mean over ranks": (
        5, "reduce", {"DDP.before_update": "self.gradients[...] = self.comm.all_reduce(self.gradients) / self.comm.size"},
        "mean over ranks"),
    "reduced in every round": (
        5, "accumulate",
        {"ShardedModel.backward": "for stage in self.stages[::-1]:\n"
                                  "    dy = stage.backward(dy, caches.pop())\n    stage.before_update()"},
        "last round only"),
    "mean of means": (
        5, "evaluate",
        slip(5, "Trainer.evaluate", "sum(chunks, np.zeros(2))) / examples.count",
             "sum(chunks) / (130, 100)[self.comm.rank]) / self.comm.size"),
        "mean of the ranks' means"),
    "exact adds locally": (
        5, "exact",
        {"DDP.backward": "return self.unit.backward(dy, cache)",
         "DDP.before_update": "self.comm.all_reduce(self.gradients, out=self.gradients)"},
        "order of the sum depends on N"),

    "padding forgotten": (6, "layout", {"padded_size": "return size"}, "padding was forgotten"),
    "only the shard is cleared": (6, "zero1", {"Zero1.zero_gradients": "self.gradients.fill(0)"}, "not zeroed"),
    "weights never shared": (6, "zero2", {"Zero2.after_update": "pass"}, "every rank's updated shard"),
    "ZeRO-1 all-reduces": (
        6, "zero1_cost", {"Zero1.before_update": "self.comm.all_reduce(self.whole_gradients, out=self.whole_gradients)"},
        "1 × all_reduce"),
    "whole gradient kept": (
        6, "zero2_cost",
        {"Zero2.backward": WHOLE_GRADIENT + "self.gradients += self.comm.reduce_scatter(whole)\nreturn dx"},
        "still attached"),
    "local norm": (6, "norm", {"sum_of_squares": "return sum(p @ p for p in pieces())"}, "rank's own sum"),
    "floating-point norm": (
        6, "exact", {"sum_of_squares": "return comm.all_reduce(np.array([sum(p @ p for p in pieces())]))[0]"},
        "depends on its grouping"),

    "everything owned": (
        7, "shards", slip(7, "Zero3.__init__", "unit.layout.shard(comm.rank)", "slice(0, unit.layout.size)"),
        "r-th equal piece"),
    "stale gather": (
        7, "gather",
        {"Zero3.unshard": "self.whole = vars(self).get('whole', self.comm.all_gather(self.parameters))\n"
                          "self.unit.attach_parameters(self.whole)"},
        "earlier gather was reused"),
    "idle rank skips the gather": (
        7, "forward",
        {"Zero3.forward": "if x is None:\n    return None, None\nself.unshard()\nreturn self.unit.forward(x, context)"},
        "rank 1: had finished, and made no such call"),
    "micro-batch overwrites": (
        7, "backward", slip(7, "Zero3.backward", "self.gradients +=", "self.gradients[...] ="), "overwrites the one"),
    "collectives swapped on one rank": (
        7, "backward",
        slip(7, "Zero3.backward", "self.unshard()",
             "if self.comm.rank == 0:\n    self.comm.reduce_scatter(whole)\nself.unshard()"),
        "the ranks made different calls"),
    "whole weights kept": (7, "memory", {"Zero3.reshard": "pass"}, "weights are still attached"),
    "shard is a slice": (
        7, "memory",
        slip(7, "Zero3.__init__", "np.zeros(unit.layout.shard_size, unit.dtype)", "np.zeros(unit.layout.size)[self.owned]"),
        "slice of one"),
    "ZeRO-3 all-reduces": (
        7, "traffic", slip(7, "Zero3.backward", "reduce_scatter(whole)", "all_reduce(whole)[self.owned]"),
        "costs two passes"),
}
# fmt: on


def test_every_assignment_has_five():
    counts = Counter(number for number, *_ in MISTAKES.values())
    assert all(counts[number] >= 5 for number in range(1, 8))


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_loses_its_task_and_is_named(name, submission, grade):
    number, task, bodies, advice = MISTAKES[name]
    result = grade(number, submission(number, bodies), task)["tests"][task]
    assert result["score"] == 0
    assert advice in result["output"]
    assert ("On rank" in result["output"]) == (number > 3 and task not in ("batches", "dealing", "layout"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values_task"), [("ZeRO-1 all-reduces", "zero1"), ("whole weights kept", "backward")]
)
def test_a_wasteful_solution_keeps_the_points_for_values(name, values_task, submission, grade):
    number, _, bodies, _ = MISTAKES[name]
    assert grade(number, submission(number, bodies), values_task)["tests"][values_task]["status"] == "passed"
