"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

# It keeps the log-sum-exp and the normalised Y all along, and sends K and V apart.
PLAIN = {
    "RunningSoftmax.__init__": """
self.q, self.y, self.lse = q, np.zeros_like(q), np.full((*q.shape[:3], 1), -np.inf, q.dtype)
""",
    "RunningSoftmax.add": """
for tile in tiles:
    s = self.q[tile.queries] @ k[tile.keys].transpose(0, 2, 1)
    s = s if tile.hidden is None else np.where(tile.hidden, -np.inf, s)
    old = self.lse[tile.queries]
    new = np.logaddexp(old, np.logaddexp.reduce(s, axis=-1, keepdims=True))
    safe = np.where(np.isinf(new), 0, new)
    self.y[tile.queries] = self.y[tile.queries] * np.exp(old - safe) + tile.drop(np.exp(s - safe)) @ v[tile.keys]
    self.lse[tile.queries] = new
""",
    "RunningSoftmax.result": "return self.y, self.lse",
    "Ring.forward": """
sums, ks, vs = [RunningSoftmax(part) for part in self.cut(q)], self.cut(k), self.cut(v)
for t in range(self.blocks):
    for i, b in enumerate(self.own):
        sums[i].add(ks[i], vs[i], masks.tiles(self.places[b], self.places[b - t]))
    if t < self.blocks - 1:
        ks.insert(0, self.group.shift(ks.pop()))
        vs.insert(0, self.group.shift(vs.pop()))
return tuple(np.concatenate([each.result()[i] for each in sums], axis=2) for i in (0, 1))
""",
}

MISTAKES = [
    Mistake(
        "the weighted sum is not rescaled",
        "softmax",
        "not all rescaled",
        edits={"RunningSoftmax.add": ("self.weighted[rows] * correction", "self.weighted[rows]")},
    ),
    Mistake(
        "dropout before the sum",
        "softmax",
        "not on the softmax's own sum",
        edits={"RunningSoftmax.add": ("row_sum(p)", "row_sum(tile.drop(p))")},
    ),
    Mistake(
        "the row's sum is taken over the tile",
        "gradient",
        "over one tile only",
        edits={"RunningGradient.add": ("self.row_total[rows]", "row_dot(p, ds)")},
    ),
    Mistake(
        "the probabilities are kept",
        "memory",
        "scores are kept",
        edits={
            "RunningSoftmax.add": (
                "np.exp(p, out=p)",
                "np.exp(p, out=p)\nvars(self).setdefault('kept', []).append(p)",
            )
        },
    ),
    Mistake(
        "consecutive blocks",
        "zigzag",
        "far more work",
        {"zigzag": "return np.arange(window).reshape(blocks, -1)"},
    ),
    Mistake(
        "every visitor goes to the next rank",
        "forward",
        "not always to another rank",
        edits={"Ring.forward": ("self._pass_on(visitors)", "[self.group.shift(each) for each in visitors]")},
    ),
    Mistake(
        "backward reuses the first keys",
        "backward",
        "go round the ring again",
        edits={"Ring.backward": ("visitors = self._pass_on(visitors)", "pass")},
    ),
    Mistake(
        "the gradients stop one hop from home",
        "backward",
        "one hop from home",
        edits={
            "Ring.backward": (
                "self._pass_on(dkvs)",
                "self._pass_on(dkvs) if turn < self.blocks - 1 else dkvs",
            )
        },
    ),
    Mistake(
        "one hop too many",
        "traffic",
        "after their last use",
        edits={"Ring.forward": ("ys, log_sum_exps =", "self._pass_on(visitors)\nys, log_sum_exps =")},
    ),
    Mistake(
        "the maximum starts at minus infinity",
        "corners",
        "is NaN",
        edits={"RunningSoftmax.__init__": ("np.finfo(q.dtype).min", "-np.inf, q.dtype")},
        keeps="softmax",
    ),
]
