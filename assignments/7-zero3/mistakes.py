"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "Zero3.__init__": """
import numpy as np
self.unit, self.comm, self.owned = unit, comm, unit.layout.shard(comm.rank)
self.parameters = np.zeros(unit.layout.shard_size, unit.dtype)
self.gradients = self.parameters.copy()
""",
    "Zero3.backward": """
whole = self.unit.whole_buffer("transient")
self.unit.attach_gradients(whole)
self.unshard()
dx = self.unit.backward(dy, cache)
self.gradients += self.comm.reduce_scatter(whole)
self.reshard()
self.unit.detach_gradients()
return dx
""",
}

FLOAT64 = {
    "Zero3.backward": (
        'self.unit.whole_buffer("transient")',
        '__import__("numpy").zeros(self.unit.layout.size)',
    )
}

MISTAKES = [
    Mistake("float64 gradient", "backward", "not in float32", edits=FLOAT64),
    Mistake("float64 traffic", "traffic", "not in float32", PLAIN, FLOAT64),
    Mistake(
        "idle rank leaves backward",
        "backward",
        "an idle rank skipped a collective",
        edits={"Zero3.backward": ("self.unshard()", "if dy is None:\n    return None\nself.unshard()")},
    ),
    Mistake(
        "everything owned",
        "shards",
        "r-th equal piece",
        PLAIN,
        {"Zero3.__init__": ("unit.layout.shard(comm.rank)", "slice(0, unit.layout.size)")},
    ),
    Mistake(
        "stale gather",
        "gather",
        "earlier gather was reused",
        {
            "Zero3.unshard": "self.whole = vars(self).get('whole', self.comm.all_gather(self.parameters))\n"
            "self.unit.attach_parameters(self.whole)"
        },
    ),
    Mistake(
        "idle rank skips the gather",
        "forward",
        "an idle rank skipped a collective",
        {
            "Zero3.forward": "if x is None:\n    return None, None\nself.unshard()\nreturn self.unit.forward(x, context)"
        },
    ),
    Mistake(
        "micro-batch overwrites",
        "backward",
        "overwrites the one",
        PLAIN,
        {"Zero3.backward": ("self.gradients +=", "self.gradients[...] =")},
    ),
    Mistake(
        "collectives swapped on one rank",
        "backward",
        "the ranks made different calls",
        PLAIN,
        {
            "Zero3.backward": (
                "self.unshard()",
                "if self.comm.rank == 0:\n    self.comm.reduce_scatter(whole)\nself.unshard()",
            )
        },
    ),
    Mistake(
        "whole weights kept",
        "memory",
        "weights are still attached",
        {"Zero3.reshard": "pass"},
        keeps="backward",
    ),
    Mistake(
        "shard is a slice",
        "memory",
        "slice of one",
        PLAIN,
        {
            "Zero3.__init__": (
                "np.zeros(unit.layout.shard_size, unit.dtype)",
                "np.zeros(unit.layout.size)[self.owned]",
            )
        },
    ),
    Mistake(
        "ZeRO-3 all-reduces",
        "traffic",
        "costs two passes",
        PLAIN,
        {"Zero3.backward": ("reduce_scatter(whole)", "all_reduce(whole)[self.owned]")},
    ),
    Mistake(
        "gradients replaced",
        "backward",
        "was replaced",
        PLAIN,
        {"Zero3.backward": ("self.gradients +=", "self.gradients = self.gradients +")},
    ),
]
