"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "evaluate": """
from minitrain.data.batching import micro_batches
rows = []
for own in micro_batches(np.arange(len(labels)), micro_batch_size, comm.rank, comm.size):
    logits = logits_of(inputs[own])
    for row, label in zip(logits, labels[own]):
        rows.append([np.logaddexp.reduce(row) - row[label], row.argmax() == label])
rows = np.array(rows, float).reshape(-1, 2)
loss, hits = comm.all_reduce(rows.sum(axis=0)) / len(labels)
return {"loss": loss, "accuracy": hits}
""",
}

MISTAKES = [
    Mistake(
        "idle rank leaves the chain",
        "accumulate",
        "an idle rank skipped a collective",
        edits={
            "ShardedModel.backward": (
                "for unit in",
                "if dy is None:\n    return caches.clear()\nfor unit in",
            )
        },
    ),
    Mistake(
        "float64 sum",
        "traffic",
        "not in float32",
        {"DDP.before_update": "self.gradients[...] = self.comm.all_reduce(self.gradients.astype(float))"},
    ),
    Mistake(
        "set is run twice",
        "evaluate",
        "86 examples in all",
        PLAIN,
        {
            "evaluate": (
                "logits = logits_of(inputs[own])",
                "logits = logits_of(inputs[own])\nlogits_of(inputs[own])",
            )
        },
    ),
    Mistake(
        "idle rank skips the model",
        "evaluate",
        "may be a collective",
        PLAIN,
        {"evaluate": ("logits_of(inputs[own])", "logits_of(inputs[own]) if len(own) else []")},
    ),
    Mistake(
        "partial batch lost", "batches", "round up", {"steps_per_epoch": "return examples // batch_size"}
    ),
    Mistake(
        "unequal rounds",
        "dealing",
        "same number of rounds",
        {
            "micro_batches": "m = micro_batch_size\nreturn [batch[i : i + m] for i in range(rank * m, len(batch), size * m)]"
        },
    ),
    Mistake("no reduction", "reduce", "rank's own gradient", {"DDP.before_update": "pass"}),
    Mistake(
        "mean over ranks",
        "reduce",
        "mean over ranks",
        {"DDP.before_update": "self.gradients[...] = self.comm.all_reduce(self.gradients) / self.comm.size"},
    ),
    Mistake(
        "reduced in every round",
        "accumulate",
        "last round only",
        {
            "ShardedModel.backward": "for unit in self.units[::-1]:\n"
            "    dy = unit.backward(dy, caches.pop())\n    unit.before_update()"
        },
    ),
    Mistake(
        "mean of means",
        "evaluate",
        "mean of the ranks' means",
        PLAIN,
        {"evaluate": ("rows.sum(axis=0)) / len(labels)", "rows.mean(axis=0)) / comm.size")},
    ),
    Mistake(
        "exact adds locally",
        "exact",
        "order of the sum depends on N",
        {
            "DDP.backward": "return self.unit.backward(dy, cache)",
            "DDP.before_update": "self.comm.all_reduce(self.gradients, out=self.gradients)",
        },
    ),
]
