"""From tokens to vectors, and back to a score for every token."""

import numpy as np

from minitrain.nn import init
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.tokens import require_positions, token_ids
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer, unused_gradient
from minitrain.nn.parameter import Parameter


class Embedding(Layer):
    """A table with a row for each token. `weight` is (count, features), and starts as N(0, 1)."""

    is_tokenwise = True

    def __init__(self, count: int, features: int, *, weight_init: init.Initializer | None = None) -> None:
        self.weight = Parameter((count, features), weight_init or init.normal(1), torch_axes=(0, 1))

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y[…] = W[x[…]], with x (…) and y (…, features). The cache is the tokens."""
        tokens = token_ids(x, self.weight.shape[0])
        return self.weight.data.take(tokens, axis=0), tokens

    def backward(self, dy: Array, cache: Cache) -> Array:
        """A look-up is the product onehot(x) W, so:

        dW[t] = Σ dy[i], over the places i with x[i] = t     (count, features)

        `dW[x] += dy` would count a repeated token once; `np.add.at` adds them all. Tokens have no gradient,
        so dx is zero.
        """
        tokens = cache
        if not self.weight.frozen:
            _add_to_rows(self.weight.grad, tokens, dy)
        return unused_gradient(tokens)


class PositionEmbedding(Layer):
    """Attention ignores order, so each place adds a vector of its own. `weight` is (context, features)."""

    is_tokenwise = True

    def __init__(self, context: int, features: int, *, weight_init: init.Initializer | None = None) -> None:
        self.weight = Parameter((context, features), weight_init or init.normal(1), torch_axes=(0, 1))

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y[n,l] = x[n,l] + W[l], with x and y (N, L, features) and L at most `context`.

        If the context has `positions`, token [n,l] gets row positions[n,l] instead. They are the cache.
        """
        positions = context.positions
        require_positions(x, self.weight.shape, positions)
        return x + self.weight.data[slice(x.shape[1]) if positions is None else positions], positions

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Each row gets the dy of the tokens that used it. Without `positions`, those are one per example:

        dW[l] = Σₙ dy[n,l]     (L, features)
        dx    = dy             (N, L, features)
        """
        positions = cache
        if self.weight.frozen:
            return dy
        if positions is None:
            self.weight.grad[: dy.shape[1]] += dy.sum(axis=0)
        else:
            _add_to_rows(self.weight.grad, np.broadcast_to(positions, dy.shape[:2]), dy)
        return dy


class Unembedding(Layer):
    """Scores each token by its row of `embedding`, whose weight it shares (Press and Wolf, 2017).

    For a head with a weight of its own, give it an Embedding that the model does not use otherwise.
    """

    is_tokenwise = True

    def __init__(self, embedding: Embedding) -> None:
        self.weight = embedding.weight

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = x Wᵀ, with x (…, features) and y (…, count). The cache is x."""
        y = x.reshape(-1, x.shape[-1]) @ self.weight.data.T
        return y.reshape(*x.shape[:-1], y.shape[-1]), x

    def backward(self, dy: Array, cache: Cache) -> Array:
        """With the leading axes as R rows, from y[r,t] = Σ_c x[r,c] W[t,c]:

        dW = dyᵀ x     (count, features), added to the embedding's own share
        dx = dy W      (R, features)
        """
        x = cache
        x_rows, dy_rows = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        if not self.weight.frozen:
            self.weight.grad += dy_rows.T @ x_rows
        dx: Array = dy_rows @ self.weight.data
        return dx.reshape(x.shape)


def _add_to_rows(table: Array, rows: Array, values: Array) -> None:
    """np.add.at(table, rows, values). Indexing single entries, not rows, puts it on its fast path."""
    entries = rows.reshape(-1, 1) * table.shape[1] + np.arange(table.shape[1])
    np.add.at(table.reshape(-1), entries.reshape(-1), values.reshape(-1))
