"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "Embedding.forward": "return self.weight.data[x], x",
    "Embedding.backward": "np.add.at(self.weight.grad, cache, dy)\nreturn np.zeros(cache.shape, dy.dtype)",
    "LayerNorm.forward": """
sigma = np.sqrt(x.var(-1, keepdims=True) + self.eps)
hat = (x - x.mean(-1, keepdims=True)) / sigma
return hat * self.weight.data + self.bias.data, (hat, sigma)
""",
    "LayerNorm.backward": """
hat, sigma = cache
others, g = tuple(range(dy.ndim - 1)), dy * self.weight.data
self.weight.grad += (dy * hat).sum(others)
self.bias.grad += dy.sum(others)
return (g - g.mean(-1, keepdims=True) - hat * (g * hat).mean(-1, keepdims=True)) / sigma
""",
    "CausalAttention.attend": """
s = np.where(np.tri(q.shape[2], dtype=bool), q @ k.mT / q.shape[3] ** 0.5, -np.inf)
e = np.exp(s - s.max(-1, keepdims=True))
p, keep = e / e.sum(-1, keepdims=True), self.keep(len(q), q.shape[2], context)
return merge_heads(self.drop(p, keep) @ v), (p, keep)
""",
    "CausalAttention.attend_backward": """
p, keep = cache
dy = split_heads(dy, self.heads)
dp = self.drop(dy @ v.mT, keep)
ds = p * (dp - (p * dp).sum(-1, keepdims=True)) / q.shape[3] ** 0.5
return ds @ k, ds.mT @ q, self.drop(p, keep).mT @ dy
""",
    "token_cross_entropy": """
n, length, count = logits.shape
losses, dlogits = cross_entropy(logits.reshape(-1, count), targets.reshape(-1))
return losses.reshape(n, length).mean(1), dlogits.reshape(logits.shape) / length
""",
    "Recompute.forward": "before = context.snapshot()\nreturn self.inner.forward(x, context)[0], (x, before)",
    "Recompute.backward": "return self.inner.backward(dy, self.inner.forward(*cache)[1])",
}


def mistake(name, task, says, function, right, wrong):
    return Mistake(name, task, says, PLAIN, {function: (right, wrong)})


FORWARD, BACKWARD = "CausalAttention.attend", "CausalAttention.attend_backward"

MISTAKES = [
    mistake(
        "repeated token",
        "embedding",
        "counted once",
        "Embedding.backward",
        "np.add.at(self.weight.grad, cache, dy)",
        "self.weight.grad[cache] += dy",
    ),
    mistake(
        "one-hot",
        "embedding",
        "a one-hot matrix",
        "Embedding.forward",
        "self.weight.data[x]",
        "(x[..., None] == np.arange(self.weight.shape[0])) @ self.weight.data",
    ),
    mistake(
        "constant variance",
        "layernorm",
        "depend on x too",
        "LayerNorm.backward",
        " - hat * (g * hat).mean(-1, keepdims=True)",
        "",
    ),
    mistake("no mask", "attend", "the mask is missing", FORWARD, "np.tri(q.shape[2], dtype=bool)", "True"),
    mistake(
        "float64 scale", "attend", "widens the scores", FORWARD, "q.shape[3] ** 0.5", "np.sqrt(q.shape[3])"
    ),
    mistake(
        "diagonal of the softmax",
        "attention",
        "all weights of its row",
        BACKWARD,
        "(p * dp).sum(-1, keepdims=True)",
        "p * dp",
    ),
    mistake(
        "no dropout in backward",
        "attention",
        "the same mask",
        BACKWARD,
        "self.drop(dy @ v.mT, keep)",
        "dy @ v.mT",
    ),
    mistake("gradient of the sum", "head", "divided by L too", "token_cross_entropy", " / length", ""),
    mistake(
        "context has moved on",
        "recompute",
        "the context counts each use",
        "Recompute.forward",
        "context.snapshot()",
        "context",
    ),
    mistake(
        "inner cache kept",
        "recompute",
        "the inner cache is kept",
        "Recompute.forward",
        "return self.inner.forward(x, context)[0],",
        "y, self.kept = self.inner.forward(x, context)\nreturn y,",
    ),
    mistake(
        "head's share lost",
        "gpt",
        "each must add its share",
        "Embedding.backward",
        "np.add.at(",
        "self.weight.grad.fill(0)\nnp.add.at(",
    ),
    mistake("finite mask", "corners", "not −∞", FORWARD, "-np.inf", "-1e9"),
]
