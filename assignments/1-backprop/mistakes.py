"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "Linear.forward": """
y = x @ self.weight.data
return (y if self.bias is None else y + self.bias.data), x
""",
    "Linear.backward": """
rows, drows = cache.reshape(-1, cache.shape[-1]), dy.reshape(-1, dy.shape[-1])
self.weight.grad += rows.T @ drows
if self.bias is not None:
    self.bias.grad += drows.sum(0)
return dy @ self.weight.data.T
""",
    "ReLU.forward": "return x * (x > 0), x",
    "ReLU.backward": "return dy * (cache > 0)",
    "log_softmax": "return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)",
    "cross_entropy": """
onehot, logs = np.eye(logits.shape[1], dtype=logits.dtype)[labels], log_softmax(logits)
return -(onehot * logs).sum(1), np.exp(logs) - onehot
""",
    "Sequential.backward": """
for layer, kept in list(zip(self.layers.values(), cache))[::-1]:
    dy = layer.backward(dy, kept)
return dy
""",
}

MISTAKES = [
    Mistake(
        "float64 output",
        "linear_forward",
        "y is float64",
        PLAIN,
        {"Linear.forward": ("y = x @", "y = x.astype(float) @")},
    ),
    Mistake(
        "no bias",
        "linear_forward",
        "bias was not added",
        {"Linear.forward": "return x @ self.weight.data, x"},
    ),
    Mistake(
        "gradient overwritten",
        "linear_backward",
        "overwritten",
        PLAIN,
        {"Linear.backward": ("weight.grad +=", "weight.grad[...] =")},
    ),
    Mistake(
        "no transpose", "linear_backward", "missing transpose", PLAIN, {"Linear.backward": ("data.T", "data")}
    ),
    Mistake(
        "weights cached",
        "linear_backward",
        "cache keeps the weights",
        {
            "Linear.forward": "return x @ self.weight.data + self.bias.data, (x, self.weight.data.T)",
            "Linear.backward": "return dy @ cache[1]",
        },
    ),
    Mistake(
        "mask from dy",
        "relu",
        "mask must come from the forward",
        PLAIN,
        {"ReLU.backward": ("cache > 0", "dy > 0")},
    ),
    Mistake(
        "gradient of the mean",
        "cross_entropy",
        "gradient of the mean",
        PLAIN,
        {"cross_entropy": ("np.exp(logs) - onehot", "(np.exp(logs) - onehot) / len(logs)")},
    ),
    Mistake(
        "softmax overflows",
        "cross_entropy",
        "overflowed",
        {"log_softmax": "return x - np.log(np.exp(x).sum(-1, keepdims=True))"},
    ),
    Mistake(
        "backward runs forwards",
        "sequential",
        "last layer to the first",
        PLAIN,
        {"Sequential.backward": ("[::-1]", "")},
    ),
    Mistake(
        "float64 one-hot",
        "cross_entropy",
        "is float64",
        PLAIN,
        {"cross_entropy": (", dtype=logits.dtype", "")},
    ),
]
