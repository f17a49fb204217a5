"""Make text with a GPT: predict the next token, draw it, append it, and go round again."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.losses import log_softmax
from minitrain.randomness import generator


def continuation(
    model: nn.Sequential, prompt: list[int], length: int, *, temperature: float, top_k: int | None, seed: int
) -> Iterator[int]:
    """Tokens without end. The model sees the latest `length`, and reads all of them anew for each token."""
    *body, head = model.layers.values()
    window, rng, context = prompt[-length:], generator(seed, "sample"), nn.Context(training=False)
    while True:
        x = np.array([window])
        for layer in body:
            x, _ = layer.forward(x, context)
        logits, _ = head.forward(x[:, -1:], context)  # Only the last place predicts something new.
        window = [*window, draw(logits[0, 0], temperature, top_k, rng)][-length:]
        yield window[-1]


def draw(logits: Array, temperature: float, top_k: int | None, rng: np.random.Generator) -> int:
    """Token t with probability ∝ exp(logits[t] / temperature), among the `top_k` likeliest."""
    if not np.isfinite(logits).all():
        raise UsageError("the model's logits are not finite: its weights have diverged, or are damaged")
    if temperature == 0:
        return int(logits.argmax())
    allowed = np.argsort(-logits, kind="stable")[:top_k]
    with np.errstate(over="ignore"):  # Near temperature 0, all but the best go to −∞.
        scaled = (logits[allowed].astype(np.float64) - logits.max()) / temperature
    return int(rng.choice(allowed, p=np.exp(log_softmax(scaled))))


def as_text(prompt: list[int], tokens: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The text that follows `prompt`, a piece at a time. A token that ends inside a character waits for the rest.

    Each piece is decoded behind the one before it, since some tokenizers drop the space that opens a text.
    """
    shown, waiting, piece = prompt, [], ""
    for token in tokens:
        waiting.append(token)
        piece = decode(shown + waiting)[len(decode(shown)) :]
        if not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            shown, waiting = waiting, []
    if waiting:
        yield piece


def attach(model: nn.Layer, weights: Mapping[str, Array]) -> None:
    """Weights alone, for forward passes. An Engine would add gradients and an optimiser's state."""
    for name, parameter in model.named_parameters().items():
        if name not in weights or (values := weights[name]).shape != parameter.shape:
            raise UsageError(f"the weights do not fit their config.json: {name} should be {parameter.shape}")
        parameter.data = values
