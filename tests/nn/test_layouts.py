"""What the layouts of a model are. tests/pytorch checks them against PyTorch's logits."""

import json

import numpy as np
import pytest

from minitrain import nn
from minitrain.interop.pytorch.layouts import Layout, Layouts, layouts_of


class Own(nn.Layer):
    def __init__(self, **members):
        vars(self).update(members)

    def forward(self, x, context):
        raise AssertionError("no pass is needed to find layouts")


def flattened(model, input_shape=None):
    layouts = layouts_of(model, input_shape)
    return {name: dict(layout.flattened) for name, layout in layouts.by_name.items() if layout.flattened}


def test_a_flattened_image_goes_from_channels_last_to_channels_first_and_back():
    weight = np.random.default_rng(0).random((2, 4, 3, 5))
    layout = Layouts.from_json(json.loads(json.dumps(Layouts({"w": Layout((1, 0), [(0, 3)])}).as_json()))).of(
        "w"
    )
    converted = layout.to_torch(weight.reshape(24, 5))
    assert np.array_equal(converted, weight.transpose(3, 2, 0, 1).reshape(5, 24))
    assert np.array_equal(layout.from_torch(converted), weight.reshape(24, 5))


def test_only_what_reads_a_flattened_image_is_reordered():
    head = nn.Flatten(), nn.Linear(24, 24), nn.Linear(24, 2)
    assert flattened(nn.Sequential(*head), (2, 4, 3)) == {"1.weight": {0: 3}}
    assert flattened(nn.Sequential(*head), (8, 3)) == {}
    assert flattened(nn.Sequential(nn.Conv2d(1, 4, 1), nn.Shortcut(1, 1), *head)) == {"3.weight": {0: 6}}
    assert flattened(nn.Sequential(nn.Conv2d(1, 4, 1), nn.Linear(4, 2), *head)) == {"3.weight": {0: 2}}
    assert flattened(nn.Sequential(nn.Conv2d(1, 24, 1), nn.GlobalAvgPool(), *head)) == {}
    assert flattened(nn.Sequential(nn.Embedding(9, 3), *head)) == {}


@pytest.mark.parametrize("norm", [nn.BatchNorm, nn.LayerNorm, nn.RMSNorm])
def test_a_flattened_image_is_still_one_after_a_norm(norm):
    found = flattened(nn.Sequential(nn.Flatten(), norm(24), nn.Linear(24, 2)), (2, 4, 3))
    assert found["1.weight"] == found["2.weight"] == {0: 3}


def test_an_adapter_reads_what_its_base_reads():
    model = nn.add_lora(nn.Sequential(nn.Flatten(), nn.Linear(24, 6), nn.Linear(6, 2)), rank=2)
    assert flattened(model, (2, 4, 3)) == {"1.weight": {0: 3}, "1.lora_a.weight": {0: 3}}


def test_a_tied_layer_keeps_one_order_and_every_name():
    tied = nn.Linear(6, 6, bias=False)
    model = nn.Sequential(nn.Flatten(), tied, nn.Recompute(nn.Sequential(again=tied)), nn.Linear(6, 2))
    assert flattened(model, (1, 2, 3)) == {"1.weight": {0: 3, 1: 3}, "3.weight": {0: 3}}
    assert layouts_of(model, (1, 2, 3)).of("1.weight").aliases == ("2.again.weight",)


def test_what_is_assumed_of_layers_of_ones_own_is_said():
    model = Own(conv=nn.Conv2d(1, 4, 1), fc=nn.Linear(24, 2), weight=nn.Parameter((2, 2), nn.init.normal(1)))
    layouts = layouts_of(model)
    assert flattened(model) == {"fc.weight": {0: 4}} and layouts.of("weight") == Layout()
    assert "your Own" in layouts.notes[0] and "weight declares no torch_axes" in layouts.notes[1]
    with pytest.raises(ValueError, match="each axis"):
        nn.Parameter((2, 2), nn.init.normal(1), torch_axes=(1, 1))
