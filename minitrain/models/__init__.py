"""The recipes' models. Each takes the images' shape (H, W, C) and the number of classes."""

from minitrain.models.cnn import flax_cnn, xla_convnet
from minitrain.models.dense import mlp
from minitrain.models.resnets import resnet

__all__ = ["flax_cnn", "mlp", "resnet", "xla_convnet"]
