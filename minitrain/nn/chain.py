"""A model of one's own whose layers run one after another."""

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.containers import Sequential
from minitrain.nn.layer import Context, Layer, held


class Chain(Layer):
    """Subclass this for a model whose inner layers run one after another, so that it can be cut into units.

    Keep the layers in attributes, lists or dicts, and write no passes. They run in the order in which they
    were assigned, unless `links` gives another.
    """

    def links(self) -> list[Layer]:
        return [member for _, member in held(vars(self).items()) if isinstance(member, Layer)]

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        return Sequential(*self.links()).forward(x, context)

    def backward(self, dy: Array, cache: Cache) -> Array:
        return Sequential(*self.links()).backward(dy, cache)
