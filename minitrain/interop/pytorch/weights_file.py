"""Weights in PyTorch's layouts, in a safetensors file, as `--init-from` reads them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from minitrain.errors import UsageError
from minitrain.interop.pytorch.layouts import Layout, Layouts
from minitrain.interop.safetensors_file import metadata_of, read_tensor, shapes_in
from minitrain.nn.arrays import Array, LazyWeights


def layouts_by_name(ndims: Mapping[str, int]) -> Layouts:
    """For a run that recorded no layouts, all there is to go by: each tensor's name and number of axes."""
    axes = {2: (1, 0), 4: (3, 2, 0, 1)}
    note = (
        "this run of a program's own model does not record its layers. Tensors named weight were taken for a "
        "Linear's (2 axes) or a Conv2d's (4 axes). A Linear after a Flatten still reads images in H, W, C order: "
        "in PyTorch, flatten with x.permute(0, 2, 3, 1).flatten(1)"
    )
    weights = [name for name in ndims if name.rpartition(".")[2] == "weight"]
    return Layouts({name: Layout(axes.get(ndims[name], ())) for name in weights}, [note])


def exported_weights(path: Path, of_model: Callable[[], Layouts]) -> LazyWeights:
    """An export of any version, or a state dict that PyTorch saved, back in minitrain's layouts."""
    metadata, shapes = metadata_of(path), shapes_in(path)
    if "layouts" in metadata:
        try:
            layouts = Layouts.from_json(json.loads(metadata["layouts"]))
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged: its layouts cannot be read: {error}") from error
    elif "minitrain" in metadata and "recipe" not in metadata:  # Undo what version 0.1.0 did.
        layouts = layouts_by_name({key: len(shape) for key, shape in shapes.items()})
    else:
        layouts = of_model()
    return in_our_layouts(LazyWeights(shapes, lambda key: read_tensor(path, key)), layouts)


def in_our_layouts(state_dict: Mapping[str, Array], layouts: Layouts) -> LazyWeights:
    """Each tensor is converted as it is read. A tied one may be there under any of its names."""
    first_names = layouts.first_names()
    keys: dict[str, list[str]] = {}
    for key in state_dict:
        name = key.replace("_orig_mod.", "")  # torch.compile adds that.
        if name.rpartition(".")[2] != "num_batches_tracked":  # PyTorch's BatchNorm counts; ours need not.
            keys.setdefault(first_names.get(name, name), []).append(key)

    def read(name: str) -> Array:
        first, *others = keys[name]
        tensor = state_dict[first]
        for other in others:
            if not np.array_equal(tensor, state_dict[other]):
                raise UsageError(f"{first} and {other} are tied in the model, but differ in the weights")
        try:
            return layouts.of(name).from_torch(tensor)
        except ValueError:
            raise UsageError(f"the weights are from another model: their {first} is {tensor.shape}") from None

    return LazyWeights(keys, read)
