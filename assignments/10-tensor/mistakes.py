"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "SplitLogits.cross_entropy": """
slicing, z = self.weight.slicing, self.masked()
is_target = np.arange(z.shape[-1]) + slicing.rank * z.shape[-1] == targets[..., None]
z = z - slicing.group.all_gather(z.max(axis=-1)[None]).max(axis=0)[..., None]
total = tree_sum([part.sum(axis=-1) for part in cut(np.exp(z), slicing.each)], slicing.group)
picked = slicing.group.all_reduce(np.where(is_target, z, 0).sum(axis=-1))
dz = (np.exp(z) / total[..., None] - is_target) / z.shape[1]
return (np.log(total) - picked).mean(axis=1), SplitLogits(dz, self.weight)
""",
}

MISTAKES = [
    Mistake(
        "a line named by one coordinate",
        "mesh",
        "both of the coordinates",
        {
            "make_groups": "per_stage = world.size // pp_size\n"
            "return [world.split(c) for c in (world.rank // tp_size, world.rank % tp_size, world.rank % per_stage)]"
        },
    ),
    Mistake(
        "Q, K and V cut as one",
        "heads",
        "all of Q",
        {"cut": "return [part.copy() for part in np.split(x, count, axis)]"},
    ),
    Mistake(
        "every rank drops out as heads 0, 1, …",
        "heads",
        "know its first",
        {"keep_own_heads": "layer.keep_groups(0, heads // slicing.ranks)"},
    ),
    Mistake(
        "dx not summed",
        "column",
        "never added",
        edits={"ColumnParallelLinear.backward": ("tree_sum(terms, self.slicing.group)", "sum(terms)")},
    ),
    Mistake(
        "whole weight gathered",
        "column",
        "could do without, such as a weight",
        edits={
            "ColumnParallelLinear.backward": (
                "return tree_sum(terms, self.slicing.group).reshape(x.shape)",
                "whole = self.slicing.gather(self.weight.data, parts=self.parts)\n"
                "return (dy if self.gather else self.slicing.gather(dy, parts=self.parts)) @ whole.T",
            )
        },
    ),
    Mistake(
        "bias added on every rank",
        "row",
        "bias was added once for each",
        edits={"RowParallelLinear.forward": ("+= self.bias.data", "+= self.bias.data * self.slicing.ranks")},
    ),
    Mistake(
        "float64 embedding",
        "vocabulary",
        "not in float32",
        edits={"SplitEmbedding.forward": (", self.weight.data.dtype)", ")")},
    ),
    Mistake(
        "whole logits gathered",
        "loss",
        "whole logits were gathered",
        {
            "SplitLogits.cross_entropy": "losses, dz = nn.token_cross_entropy(np.asarray(self), targets)\n"
            "dz = np.pad(dz, [(0, 0), (0, 0), (0, self.weight.padding)])\n"
            "return losses, SplitLogits(self.weight.slicing.own(dz), self.weight)"
        },
    ),
    Mistake(
        "padding not masked",
        "loss",
        "got a probability",
        edits={"SplitLogits.cross_entropy": ("self.masked()", "self.share.copy()")},
    ),
    Mistake(
        "plain all-reduce",
        "exact",
        "from left to right",
        {"tree_sum": "return group.all_reduce(sum(terms))"},
        keeps="sum",
    ),
    Mistake(
        "a rank without tokens leaves",
        "corners",
        "skipped a collective",
        edits={
            "SplitEmbedding.forward": (
                "y[mine] =",
                "if not mine.any():\n    return y, (rows, mine)\ny[mine] =",
            )
        },
    ),
    Mistake(
        "maximum over the padding",
        "loss",
        "over the padding too",
        PLAIN,
        {"SplitLogits.cross_entropy": ("z.max(axis=-1)[None]", "self.share.max(axis=-1)[None]")},
    ),
    Mistake(
        "no range check",
        "vocabulary",
        "no range check",
        edits={"SplitEmbedding.forward": ("token_ids(x, self.weight.whole.shape[0])", "x")},
    ),
]
