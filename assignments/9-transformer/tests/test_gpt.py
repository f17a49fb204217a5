import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.models.transformer import gpt


def make(dtype):
    model = gpt(11, layers=2, heads=2, width=8, context=6, dropout=0.1)
    model.initialize(0, dtype)
    for name, parameter in model.named_parameters().items():
        parameter.data[...] = random(name).normal(0, 0.5, parameter.shape)
    return model


def step(model, tokens):
    logits, cache = model.forward(tokens[:, :-1], nn.Context())
    losses, dlogits = nn.token_cross_entropy(logits, tokens[:, 1:])
    return losses.sum(), lambda: model.backward(dlogits, cache)


def test_no_logit_depends_on_a_later_token():
    model, tokens = make(np.float64), random("tokens").integers(11, size=(2, 6))
    other = np.concatenate([tokens[:, :3], (tokens[:, 3:] + 1) % 11], axis=1)
    first, second = (model.forward(x, nn.Context(training=False))[0] for x in (tokens, other))
    likely = "information flows backwards, through the mask or through a mean over the wrong axis."
    expect_close(
        "With other tokens from place 3 on, the logits before it", second[:, :3], first[:, :3], likely
    )


def test_every_gradient_in_a_random_direction_and_in_float32():
    model, narrow, tokens = make(np.float64), make(np.float32), random("tokens").integers(11, size=(3, 6))
    step(model, tokens)[1]()
    loss, backward = step(narrow, tokens)
    backward()
    expect(
        loss.dtype == np.float32, f"A float32 model's loss is {loss.dtype}.", "some layer widens its output."
    )
    for name, parameter in reversed(model.named_parameters().items()):
        direction, losses, start = random("way", name).normal(size=parameter.shape), [], parameter.data.copy()
        for distance in (1e-6, -1e-6, 0):
            parameter.data[...] = start + distance * direction
            losses.append(step(model, tokens)[0])
        size = np.linalg.norm(parameter.grad)
        got, want = np.sum(parameter.grad * direction), (losses[0] - losses[1]) / 2e-6
        likely = remember(
            "later layers' gradients are right, so the fault is in this layer or in the dx that it gets."
        )
        if name == "tokens.weight":
            likely = remember("the table is used at both ends of the model, and each must add its share.")
        expect(abs(got - want) < 1e-5 * size, f"The slope along {name} is {got:.7g}, not {want:.7g}.", likely)
        gradient = narrow.named_parameters()[name].grad
        expect_close(f"{name}.grad in float32", gradient, parameter.grad, tolerance=1e-3)
