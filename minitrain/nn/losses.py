"""Losses. Each returns every example's loss, and the gradient of their *sum*.

The Engine divides by the global batch size, once. A mean taken here would be a mean over one rank's
micro-batch, and a mean of such means is wrong as soon as the micro-batches differ in size.
"""

from collections.abc import Callable

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.labels import class_labels
from minitrain.nn.checks.tokens import IGNORED, token_targets
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer

Loss = Callable[[Array, Array], tuple[Array, Array]]


def log_softmax(x: Array) -> Array:
    """x − log Σ exp x along the last axis. Shifting by the maximum keeps exp from overflowing."""
    shifted = x - x.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Softmax cross-entropy of logits (N, classes) and integer labels (N,).

    losses[n] = −log softmax(logits[n])[labels[n]]     (N,)
    dlogits   = softmax(logits) − onehot(labels)       (N, classes)
    """
    labels = class_labels(labels, logits)
    rows = np.arange(len(labels))
    log_probabilities = log_softmax(logits)
    dlogits = np.exp(log_probabilities)
    dlogits[rows, labels] -= 1
    return -log_probabilities[rows, labels], dlogits


def token_cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Cross-entropy of logits (N, L, V) and targets (N, L), in nats per token. An example is one window.

    losses[n] = −1/L · Σₗ log softmax(logits[n,l])[targets[n,l]]     (N,)
    dlogits   = (softmax(logits) − onehot(targets)) / L              (N, L, V)

    A target of −100 is left out of the sum, and has no gradient. L stays as it is: only the Engine knows how
    many tokens count in the global batch, and it rescales the loss to their mean.

    Logits are a language model's largest array, so only one more of their size is made.
    """
    targets = token_targets(targets, logits)
    windows, length = targets.shape
    ignored = targets == IGNORED
    chosen = np.arange(windows)[:, None], np.arange(length), np.where(ignored, 0, targets)
    dlogits = logits - logits.max(axis=-1, keepdims=True)
    target_logits = dlogits[chosen]
    np.exp(dlogits, out=dlogits)
    totals = dlogits.sum(axis=-1)
    dlogits /= totals[..., None] * length
    dlogits[chosen] -= 1 / length
    dlogits[ignored] = 0
    return np.where(ignored, 0, np.log(totals) - target_logits).mean(axis=1), dlogits


def nll(log_probabilities: Array, labels: Array) -> tuple[Array, Array]:
    """Negative log-likelihood: losses[n] = −log_probabilities[n, labels[n]], with gradient −onehot(labels)."""
    labels = class_labels(labels, log_probabilities)
    rows = np.arange(len(labels))
    gradient = np.zeros_like(log_probabilities)
    gradient[rows, labels] = -1
    return -log_probabilities[rows, labels], gradient


class LogSoftmax(Layer):
    """Followed by `nll`, this is `cross_entropy` in two steps."""

    is_tokenwise = True

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = x − log Σ exp x, along the last axis."""
        y = log_softmax(x)
        return y, y

    def backward(self, dy: Array, cache: Cache) -> Array:
        """∂yᵢ/∂xⱼ = δᵢⱼ − exp yⱼ, so dx = dy − exp(y) · Σ dy."""
        y = cache
        dx: Array = dy - np.exp(y) * dy.sum(axis=-1, keepdims=True)
        return dx
