"""Bugs in data parallelism, ZeRO and recomputation, and three that change no number."""

from minitrain.course.gallery.bug import GPT, MLP, ROWS, Bug, located

_WIDE = "--data mnist-sample --hidden 512,512,512,512,512,512 --lr 0.001 --micro-batch-size 30"

MEAN_OF_MEANS = Bug(
    description="Each micro-batch's loss is divided by its own number of tokens, so the gradient is a mean of means.",
    symptom="On prompts and completions of different lengths, the first loss is the same, and the later ones are not.",
    model=ROWS,
    mesh="--micro-batch-size 1",
    edits={
        "engine/scores.py::divisors": (
            "return examples, [max(counted, 1) / max(_length(batch.targets), 1) for batch in batches]",
            "tokens = [_counts(batch.targets, batch.examples)[1] * len(batches) * data.size for batch in batches]\n"
            "return examples, [max(n, 1) / max(_length(b.targets), 1) for n, b in zip(tokens, batches, strict=True)]",
        )
    },
    shows=(
        "DIFFER +one process with micro-batches",
        *located("loss", "the gradient that the loss hands to head"),
    ),
    story="""Users of transformers found that gradient accumulation gave other losses than one large batch. Each
    micro-batch took the mean over its own tokens, so a token in a short micro-batch weighed more than one in a long
    one. The cure is to count the tokens of the whole batch first. One process with the same micro-batches has the
    same fault, which is why the check also tries another micro-batch size.""",
    report="https://github.com/huggingface/transformers/pull/34191",
)

STALE_WEIGHTS = Bug(
    description="The updated shards are gathered too early, so a forward pass reads weights of the step before.",
    symptom="The first loss is the same. After that the model learns more slowly on several ranks.",
    model=GPT,
    stage="zero1",
    edits={
        "engine/engine.py::Engine.update": (
            'with self.comm.meter.span("update", "update"):\n'
            "                    optimizer.update(lr=lr, count=position.updates, loss_scale=scale, clip=clip)\n"
            "                optimizer.publish()",
            "optimizer.publish()\n"
            'with self.comm.meter.span("update", "update"):\n'
            "    optimizer.update(lr=lr, count=position.updates, loss_scale=scale, clip=clip)",
        )
    },
    shows=located("forward", "tokens.weight, as layer tokens reads it", "one step late", "drift"),
    story="""Megatron-LM can gather the updated weights during the next forward pass, one bucket at a time. When the
    layers ran in another order than the buckets, some ran before their gather, on the last step's weights. Here the
    order is wrong in a simpler way, with the same effect: a rank's own shard is new, and all others are old.""",
    report="https://github.com/NVIDIA/Megatron-LM/issues/950",
)

UPDATES_A_COPY = Bug(
    description="The optimiser updates one copy of the weights, and the model goes on reading another.",
    symptom="With ZeRO-3 the loss does not fall. Nothing fails, and the first loss is right.",
    model=MLP,
    stage="zero3",
    edits={
        "parallel/zero3.py::Zero3.unshard": (
            "self.unit.attach_parameters(self.comm.all_gather(self.parameters))",
            'if not hasattr(self, "whole_parameters"):\n'
            "    self.whole_parameters = self.comm.all_gather(self.parameters)\n"
            "self.unit.attach_parameters(self.whole_parameters)",
        )
    },
    shows=located("forward", r"\S+weight, as layer \S+ reads it", "one step late"),
    story="""With Accelerate and FSDP, a model could train for hours at a constant loss. Wrapping the model had replaced
    its parameters, and an optimiser that was made earlier still held the old ones. Here the two part in ZeRO-3's
    gather. The updated weights of step 1 are right; what the layers read in step 2 is not.""",
    report="https://github.com/huggingface/accelerate/issues/3256",
)

DIRTY_BUFFER = Bug(
    description="Part of the gradient buffer is not zeroed, so the next step adds to what was left in it.",
    symptom="The first two losses are the same, and then the curves part. With --exact they do not.",
    model=MLP,
    stage="zero1",
    edits={
        "parallel/zero1.py::Zero1.zero_gradients": (
            "(self.gradients if self.exact else self.whole_gradients).fill(0)",
            "self.gradients.fill(0)",
        )
    },
    shows=("DIFFER .* without --exact", *located("reduction", "the summed gradient of", "step +2\n")),
    story="""To save memory, Megatron-LM received gathered weights into the gradient buffer, and did not zero it
    afterwards. Backward passes add to that buffer, so the gradients began from rubbish. Here a rank zeroes only its
    own shard, and the rest still holds its last gradient.""",
    report="https://github.com/NVIDIA/Megatron-LM/pull/4609",
)

OTHER_MASKS = Bug(
    description="A recomputed forward pass draws new dropout masks, so the gradient belongs to another loss.",
    symptom="--recompute should cost time and change nothing. The first loss is the same, but the later ones differ.",
    model=f"{MLP} --dropout 0.3",
    mesh="--recompute",
    edits={
        "nn/containers.py::Recompute.backward": (
            "x, before = cache",
            "x, before = cache\nbefore = replace(before, step=before.step + 1)",
        )
    },
    shows=located("backward", "the gradient "),
    story="""OLMo-core did not keep the random state for recomputation, which did no harm until a model had dropout.
    Then the backward pass met other masks than the forward pass had used. Training still worked, only worse: the
    fault was found because switching recomputation off lowered the loss.""",
    report="https://github.com/allenai/OLMo-core/pull/828",
)

HANG = Bug(
    description="A rank that has no examples leaves out a collective that the others wait for.",
    symptom="The job stops in its first step. Under plain MPI it would hang for ever. With --batch-size 64 it runs.",
    model=f"{MLP} --batch-size 48 --micro-batch-size 16",
    mesh="--timeout 20",
    stage="zero2",
    edits={
        "parallel/zero2.py::Zero2.backward": (
            'whole_gradients = self.unit.whole_buffer("transient")',
            'if dy is None:\n    return None\nwhole_gradients = self.unit.whole_buffer("transient")',
        )
    },
    tool="guards",
    shows=("reduce_scatter", "zero2.py"),
    story="""In UCCL's library for expert parallelism, a rank with no tokens returned early, and the others waited for
    its message until they timed out. A collective needs every rank, even one that has only zeros to give. minitrain's
    ranks compare each call before they make it, so the hang becomes a message with both places.""",
    report="https://github.com/uccl-project/uccl/pull/940",
)

STRAGGLER = Bug(
    description="One rank stops to collect garbage, and all others wait for it in their next collective.",
    symptom="The losses are right, but a step on two ranks takes many times as long as on one.",
    model=MLP,
    mesh="--trace",
    stage="zero3",
    edits={
        "parallel/zero3.py::Zero3.reshard": (
            "self.unit.detach_parameters()",
            "self.unit.detach_parameters()\nif self.owned.start:\n    import gc\n    gc.collect()",
        )
    },
    tool="timeline",
    story="""Python collects garbage when it sees fit, on each rank at another moment, and each time all other ranks
    wait. torchtitan therefore has all ranks collect in the same step. On the timeline the slow rank is the one with
    the short collectives: it comes last, and never waits.""",
    report="https://github.com/pytorch/torchtitan/pull/148",
)

LEAK = Bug(
    description="A forgotten reference keeps ZeRO-3's gathered weights alive after they were released.",
    symptom="The losses are right, but ZeRO-3's peak memory is higher than ZeRO-2's, and should be lower.",
    model=_WIDE,
    mesh="--trace",
    stage="zero3",
    edits={
        "parallel/zero3.py::Zero3.unshard": (
            "self.unit.attach_parameters(self.comm.all_gather(self.parameters))",
            "self.gathered = self.comm.all_gather(self.parameters)\nself.unit.attach_parameters(self.gathered)",
        )
    },
    tool="meter",
    story="""A user of DeepSpeed saw ZeRO-3 release a layer's weights, and no memory come back; the likely cause was a
    reference that PyTorch kept for the backward pass. An array lives as long as anything refers to it. The meter
    counts it for just that long, so its curve climbs through the first forward pass and never comes down.""",
    report="https://github.com/deepspeedai/DeepSpeed/issues/1465",
)
