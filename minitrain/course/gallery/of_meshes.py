"""Bugs in tensor, pipeline, context and expert parallelism."""

from minitrain.course.gallery.bug import GPT, LLAMA, ROWS, Bug, located

_SGD = "--optimizer sgd --lr 0.3 --weight-decay 0"  # Adam would hide most of a gradient's scale.

DRIFTING_NORMS = Bug(
    description="Only the first tensor rank clips the gradients of replicated weights, so the replicas drift apart.",
    symptom="With tensor parallelism the first loss is the same, and the later ones slowly part.",
    model=f"{LLAMA} {_SGD} --clip-norm 0.1",
    mesh="--tp-size 2",
    edits={
        "parallel/sharded_optimizer.py::ShardedOptimizer.update": (
            "gradient = self._gradient(state, block, decay, loss_scale, clip)",
            "is_own = isinstance(parameter, SplitParameter) or self.mesh.tensor.rank == 0\n"
            "gradient = self._gradient(state, block, decay, loss_scale, clip if is_own else 1.0)",
        )
    },
    shows=located("update", r"the updated \S*norm.weight", "only rank 1", "drift"),
    story="""In BigScience's Megatron-DeepSpeed, the LayerNorm weights were found to differ between tensor ranks, though
    each rank should hold the same copy. Nothing ever compares such copies: they stay equal only as long as every rank
    makes the same update. Here the rule that counts a replicated weight once in the norm has got into the clipping.""",
    report="https://github.com/bigscience-workshop/Megatron-DeepSpeed/pull/270",
)

PART_OF_THE_NORM = Bug(
    description="The gradient norm counts only the first tensor rank's share of the split weights.",
    symptom="With tensor parallelism the logged gradient norm is smaller, and the loss falls a little faster.",
    model=f"{GPT} {_SGD} --clip-norm 0.1",
    mesh="--tp-size 2",
    edits={
        "parallel/sharded_optimizer.py::ShardedOptimizer._counted": (
            "isinstance(parameter, SplitParameter) or self.mesh.tensor.rank == 0",
            "self.mesh.tensor.rank == 0",
        )
    },
    shows=located("update", "the gradient norm"),
    story="""DeepSpeed took the norm of a flat buffer that held both split and replicated weights, and treated all of it
    as replicated. So only the first tensor rank counted. On four ranks the norm was about half of the true one, and
    clipping let larger steps through.""",
    report="https://github.com/deepspeedai/DeepSpeed/pull/5411",
)

SCALED_AT_EACH_STAGE = Bug(
    description="Each pipeline stage divides the gradient that it receives by the number of micro-batches once more.",
    symptom="In a pipeline the gradient norm is smaller from the first step on, and the later losses differ.",
    model=f"{GPT} {_SGD} --micro-batch-size 2",
    mesh="--pp-size 2",
    edits={
        "parallel/pipeline.py::Pipeline.run": (
            "dys[key] = self._receive(instruction, stage + 1).array",
            "dy = self._receive(instruction, stage + 1).array\ndys[key] = None if dy is None else dy / len(inputs)",
        )
    },
    shows=located("backward", "the gradient dy that reaches block", "exactly 1/4 times"),
    story="""DeepSpeed divided by the number of micro-batches at the end of every pipeline stage. That is right only for
    the last one, where the loss is. Every earlier pipeline stage got a gradient that was divided already.""",
    report="https://github.com/deepspeedai/DeepSpeed/pull/8154",
)

RESCALED_TOTAL = Bug(
    description="A pipeline scales the gradients that it has already accumulated, so early micro-batches fade.",
    symptom="In a pipeline the gradient norm is much smaller, and the loss falls more slowly.",
    model=f"{GPT} {_SGD} --micro-batch-size 2",
    mesh="--pp-size 2",
    stage="zero2",
    edits={
        "parallel/pipeline.py::Pipeline._backward": (
            "if stage > 0:",
            "for unit in self.stages[stage].all_units:\n    unit.gradients /= number + 1\nif stage > 0:",
        )
    },
    shows=located("reduction", "the summed gradient of", r"all \d+ tensors differ"),
    story="""PyTorch's pipeline schedules scale the gradients when they finish. torchtitan ran a schedule several times
    per step, so the total was scaled again and again, and became a moving average in place of a sum. Each
    micro-batch's own gradient is right here; only their sum is wrong.""",
    report="https://github.com/pytorch/torchtitan/issues/1733",
)

UNTIED = Bug(
    description="The gradients of a tied weight are not added across pipeline ranks, so its two copies part.",
    symptom="In a pipeline the model learns, but from the second step on not what one process learns.",
    model=GPT,
    mesh="--pp-size 2",
    edits={
        "parallel/tied_weights.py::add_tied_gradients": (
            "and not unit.frozen:",
            "and not unit.frozen and set(unit.homes) == {pipeline.rank}:",
        )
    },
    shows=located("reduction", "the summed gradient of tokens.weight", "only the terms from", "drift"),
    story="""A user of Megatron-LM found that the head no longer equalled the embedding to which it was tied, while
    training went on as if all were well. A pipeline has one copy at each end, and they stay equal only if both get
    the sum of both gradients.""",
    report="https://github.com/NVIDIA/Megatron-LM/issues/656",
)

NOT_SUMMED_OVER_TOKENS = Bug(
    description="Gradients are summed over the replicas, but not over the ranks that split the sequence.",
    symptom="With context parallelism the first loss is the same, but the gradient norm is not.",
    model=GPT,
    mesh="--cp-size 2",
    edits={"engine/building.py::shard_model": ("mesh.sharding", "mesh.data")},
    shows=located("reduction", "the summed gradient of", "only the terms from rank 0", "drift"),
    story="""When ranks split the sequence, each sees other tokens, just as replicas see other examples. So the gradient
    of every weight that they share must be summed over them. In Megatron-LM the last norm's gradient was seen to
    differ from rank to rank. Here no weight gets that sum.""",
    report="https://github.com/NVIDIA/Megatron-LM/issues/1446",
)

DOUBLED_EXPERTS = Bug(
    description="The experts' gradients are multiplied by the number of expert-parallel ranks.",
    symptom="With expert parallelism the losses agree, but the logged gradient norm is very slightly larger.",
    model=f"{LLAMA} --experts 4 --micro-batch-size 2",
    mesh="--ep-size 2",
    edits={
        "parallel/experts.py::ExpertParallel.backward": (
            "_by_rank(dy, cache.counts))\n        return self.to_sources(",
            "_by_rank(dy * self.group.size, cache.counts))\nreturn 1 / self.group.size * self.to_sources(",
        )
    },
    shows=located("reduction", r"the summed gradient of \S+experts", "exactly 2 times"),
    story="""With two expert ranks in PyTorch, every expert's gradient was exactly twice too large, and the loss curves
    did not show it. Adam divides by the gradient's own size. Fewer ranks hold an expert than hold the other weights,
    but its gradient has all ranks' tokens already, so it needs no correction for that.""",
    report="https://github.com/pytorch/pytorch/issues/160285",
)

OWN_TOKEN_COUNTS = Bug(
    description="Each context block divides by its own number of counted tokens, and not by that of the whole window.",
    symptom="With context parallelism, on prompts and completions, the first loss is the same but its gradient is not.",
    model=ROWS,
    mesh="--cp-size 2",
    edits={
        "engine/split_window.py::BlockLogits.cross_entropy": (
            "values /= window.blocks",
            "values *= (targets >= 0).sum() / max((own >= 0).sum(), 1) / window.blocks**2",
        )
    },
    shows=(
        "DIFFER +one process with 2 context blocks",
        *located("loss", "the gradient that the loss hands to head"),
    ),
    story="""In Megatron-LM each context rank took the mean over its own counted tokens, and the ranks' gradients were
    then averaged. A mask gives the ranks different counts, so the objective changed with the number of ranks.""",
    report="https://github.com/NVIDIA/Megatron-LM/pull/7513",
)

RING_STANDS_STILL = Bug(
    description="The backward pass of ring attention uses the first block's keys and values at every turn.",
    symptom="With context parallelism the first loss is the same, and the later ones slowly part.",
    model=f"{ROWS} --lr 0.03",
    mesh="--cp-size 2",
    edits={
        "parallel/context.py::Ring.backward": (
            "visitors = self._pass_on(visitors)",
            "self._pass_on(visitors)",
        )
    },
    shows=located("backward", "the gradient dx that block2.attention.branch.heads returns"),
    story="""The ring in diffusers passed the keys and values on, but its backward kernel read those that were saved at
    the first turn. The forward pass was right, so sampling worked and only training was harmed. One process with the
    same blocks has the same fault, which is why the check also tries a run without blocks.""",
    report="https://github.com/huggingface/diffusers/issues/14265",
)

SHIFTED_AFTER_THE_CUT = Bug(
    description="The targets are shifted after the window is cut, so a piece's last token gets the wrong target.",
    symptom="With context parallelism even the first loss is a little different.",
    model=GPT,
    mesh="--cp-size 2",
    edits={
        "engine/split_window.py::BlockLogits.cross_entropy": (
            "for logits, own in zip(self.blocks, window.blocks_of(window.own_tokens(targets)), strict=True):",
            "tokens = window.blocks_of(window.own_tokens(np.roll(targets, 1, axis=1)))\n"
            "for logits, own in zip(self.blocks, (np.roll(t, -1, axis=1) for t in tokens), strict=True):",
        )
    },
    shows=located("loss", "the gradient that the loss hands to head"),
    story="""A token's target is the next token. verl's fused kernels made the targets by rolling the tokens, which had
    been cut among the ranks already. So the last token of each rank was taught to predict that rank's first. All
    shapes were right, and only one target per rank was wrong.""",
    report="https://github.com/verl-project/verl/pull/6268",
)

MEMORY_ORDER = Bug(
    description="A collective sends a transposed array as it lies in memory, so the values arrive in the wrong places.",
    symptom="With context parallelism the losses are right, but the accuracy is lower.",
    model=f"{ROWS} --lr 0.03",
    mesh="--cp-size 2",
    edits={"comm/communicator.py::Communicator.all_gather": ("flat_input(shard)", 'shard.ravel(order="K")')},
    shows=("in +the collective all_gather of the context group", "in the wrong places"),
    story="""Some of PyTorch's collectives on Gloo read a tensor's memory from start to end, whatever its strides, and
    returned wrong values without an error. Most tensors are contiguous, so most programs never noticed. A collective
    can be checked without a second run: what the ranks got must be what they gave.""",
    report="https://github.com/pytorch/pytorch/issues/192920",
)
