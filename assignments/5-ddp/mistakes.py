"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "Trainer.evaluate": """
examples = self.test_examples if data is None else self._examples(data, None)
chunks = self._infer(examples, lambda y, t: self._sums(self._loss(y, t)[0], y, t))
chunks = [chunk for chunk in chunks if chunk is not None]
loss, hits = self._bookkeeping.all_reduce(sum(chunks, np.zeros(2))) / examples.count
return {"loss": float(loss), "accuracy": float(hits)}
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
        "460 examples in all",
        PLAIN,
        {
            "Trainer.evaluate": (
                "chunks = self._infer",
                "self._infer(examples, lambda y, t: y)\nchunks = self._infer",
            )
        },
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
        {
            "Trainer.evaluate": (
                "sum(chunks, np.zeros(2))) / examples.count",
                "sum(chunks) / (130, 100)[self.comm.rank]) / self.comm.size",
            )
        },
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
