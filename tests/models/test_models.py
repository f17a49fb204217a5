import pytest

from minitrain import models
from minitrain.errors import UsageError


def count(model):
    return sum(parameter.size for parameter in model.named_parameters().values())


@pytest.mark.parametrize(
    ("build", "published"), [(models.mlp, 203_530), (models.flax_cnn, 824_458), (models.xla_convnet, 21_900)]
)
def test_mnist_models_have_the_published_sizes(build, published):
    assert count(build((28, 28, 1), 10)) == published


@pytest.mark.parametrize("style", ["mlx", "haiku"])
def test_resnets_have_the_published_sizes(style):
    published = {20: 269_722, 32: 464_154, 44: 658_586, 56: 853_018, 110: 1_727_962, 1202: 19_421_274}
    assert {
        depth: count(models.resnet((32, 32, 3), 10, depth=depth, style=style)) for depth in published
    } == published


def test_images_that_are_too_small_are_refused():
    with pytest.raises(UsageError, match="at least 16×16"):
        models.xla_convnet((15, 28, 1), 10)
