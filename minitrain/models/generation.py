"""Make text with a language model: predict the next token, draw it, append it, and go round again."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from minitrain import nn, validation
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import tensors_of
from minitrain.nn.losses import log_softmax
from minitrain.randomness import generator


def generate(
    model: nn.Layer,
    weights: Mapping[str, Array],
    prompt: Iterable[int],
    *,
    context: int,
    tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    stop: Collection[int] = (),
    vocabulary: int | None = None,
) -> Iterator[int]:
    """Up to `tokens` tokens that follow `prompt`, ending before the first one that is in `stop`.

    The model sees the latest `context` tokens. Only tokens below `vocabulary` are drawn, if that is given.
    """
    window, rng = [int(token) for token in prompt], generator(seed, "sample")
    if not window:
        raise UsageError("the prompt is empty, and a language model needs one token to start from")
    validation.whole_number("context", context, least=1)
    validation.amount("temperature", temperature)
    if top_k is not None:
        validation.whole_number("top_k", top_k, least=1)
    predict = _Predictor(with_weights(model, weights), context, min(len(window) + tokens, context))

    def made() -> Iterator[int]:
        for _ in range(tokens):
            window.append(draw(predict(window)[:vocabulary], temperature, top_k, rng))
            if window[-1] in stop:
                return
            yield window[-1]

    return made()


class _Predictor:
    """The logits of the token that follows a growing text. With a key-value cache, each token is read once."""

    def __init__(self, model: nn.Layer, context: int, capacity: int) -> None:
        self.model, self.context = model, context
        self.cache, self.cached = nn.KVCache(capacity), 0
        # A layer of the user's own may know nothing of the cache, and would then see only the newest token.
        layers = model.named_layers().values()
        is_ours = all(map(is_built_in, layers))
        self.layers = list(model.layers.values()) if is_ours and isinstance(model, nn.Sequential) else []

    def __call__(self, text: list[int]) -> Array:
        if not self.layers or not isinstance(self.layers[-1], nn.Linear | nn.Unembedding):
            return _last(self.model.forward(np.array([text[-self.context :]]), nn.Context(training=False))[0])
        if len(text) <= self.context:
            x, places = np.array([text[self.cached :]]), np.arange(self.cached, len(text))
            context = nn.Context(training=False, draws={}, kv_cache=self.cache, places=places)
            self.cached = len(text)
        else:  # The window slides, so every token has a new position, and what is cached no longer holds.
            x, context = np.array([text[-self.context :]]), nn.Context(training=False)
        *body, head = self.layers
        for layer in body:
            x = layer.forward(x, context)[0]
        return _last(head.forward(x[:, -1:], context)[0])  # Only the last place predicts something new.


def _last(logits: Array) -> Array:
    if logits.ndim != 3:
        raise UsageError(f"a language model gives logits (N, L, vocabulary), not {logits.shape}")
    return np.asarray(logits[0, -1])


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


def with_weights(model: nn.Layer, weights: Mapping[str, Array]) -> nn.Layer:
    """A copy of the layers, for forward passes, that shares `weights`. An Engine may hold the model itself."""
    if extra := weights.keys() - tensors_of(model).keys():
        raise UsageError(f"the weights do not fit the model: it has no {min(extra)}")
    replacements: dict[int, object] = {}
    for name, parameter in model.named_parameters().items():
        if name not in weights or (values := weights[name]).shape != parameter.shape:
            raise UsageError(f"the weights do not fit the model: {name} should be {parameter.shape}")
        replacements[id(parameter)] = filled = nn.Parameter(parameter.shape, parameter.init)
        filled.data = values
    model = copy.deepcopy(model, replacements)
    model.prepare(np.float32)
    for name, buffer in model.named_buffers().items():
        buffer.data = weights[name]
    return model
