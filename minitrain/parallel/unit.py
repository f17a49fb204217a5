"""A unit: consecutive layers whose parameters share one flat buffer, and so one collective."""

from minitrain.comm import Communicator
from minitrain.meter.meter import Meter
from minitrain.nn.arrays import Array, Cache, DType
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer
from minitrain.nn.parameter import Parameter
from minitrain.parallel.layout import FlatLayout


class Unit:
    """Runs its layers on whatever buffers a ZeRO stage attaches.

    A rank with no micro-batch left passes None for x and dy. It computes nothing, but its ZeRO stage
    still joins every collective, contributing zeros. None means nothing else: no layer may hand one on.
    """

    # The ranks that have this unit, where they are fewer than all data-parallel ones, as for an expert.
    replicas: Communicator | None = None

    def __init__(
        self,
        name: str,
        layer: Layer,
        ranks: int,
        dtype: DType,
        meter: Meter,
        parameters: list[Parameter] | None = None,
    ) -> None:
        """The buffer holds all of the layer's parameters, unless `parameters` names some."""
        self.name = name
        self.layer = layer
        held = list(layer.named_parameters().values()) if parameters is None else parameters
        self.layout = FlatLayout(held, ranks)
        self.frozen = all(parameter.frozen for parameter in held)
        self.dtype = dtype
        self.meter = meter

    def whole_buffer(self, kind: str) -> Array:
        """Zeros for the whole unit, counted as `kind`: "parameters", "gradients" or "transient"."""
        return self.meter.zeros(kind, self.layout.size, self.dtype)

    def shard_buffer(self, kind: str) -> Array:
        """Zeros for one shard. A slice of a whole buffer would not do: it keeps all of that alive."""
        return self.meter.zeros(kind, self.layout.shard_size, self.dtype)

    def attach_parameters(self, flat: Array) -> None:
        """Make each parameter's `data` a view of a whole buffer."""
        for parameter, view in zip(self.layout.parameters, self.layout.views(flat), strict=True):
            parameter.data = view

    def attach_gradients(self, flat: Array) -> None:
        """Make each parameter's `grad` a view of a whole buffer, which backward then adds to."""
        for parameter, view in zip(self.layout.parameters, self.layout.views(flat), strict=True):
            parameter.grad = view

    def detach_parameters(self) -> None:
        """Drop the views, so that the buffer is freed unless something else refers to it."""
        for parameter in self.layout.parameters:
            del parameter.data

    def detach_gradients(self) -> None:
        for parameter in self.layout.parameters:
            del parameter.grad

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        if x is None:
            return None, None
        with self.meter.span(self.name, "forward"):
            y, cache = self.layer.forward(x, context)
        self.meter.track_activations(cache)
        return y, cache

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        if dy is None:
            return None
        with self.meter.span(self.name, "backward"):
            return self.layer.backward(dy, cache)
