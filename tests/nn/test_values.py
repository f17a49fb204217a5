"""Forward values and conventions, which a gradient check cannot see."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitrain import nn
from minitrain.nn.kernels import bands, windows
from minitrain.nn.kernels.half import narrow, rounded, widen
from minitrain.nn.mixed_precision import with_storage

TRAINING = nn.Context()


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(4, 8))
def test_convolution_equals_the_plain_loops(channels, size, stride, pad, side):
    layer = nn.Conv2d(channels, 2, size, stride=stride, padding=pad)
    layer.initialize(dtype=np.float64)
    x = np.random.default_rng(side).standard_normal((3, side, side + 1, channels))
    y, _ = layer.forward(x, TRAINING)
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    assert y.shape[1:3] == tuple(len(range(0, n - size + 1, stride)) for n in padded.shape[1:3])
    for n, r, c in np.ndindex(y.shape[:3]):
        window = padded[n, r * stride :, c * stride :][:size, :size]
        np.testing.assert_allclose(y[n, r, c], np.tensordot(window, layer.weight.data, 3) + layer.bias.data)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_convolution_in_blocks_that_do_not_divide_the_batch(monkeypatch, channels, padding):
    monkeypatch.setattr(windows, "_BLOCK_BYTES", 6000)
    monkeypatch.setattr(bands, "_BLOCK_BYTES", 6000)
    x = np.random.default_rng(0).standard_normal((11, 4, 5, channels))
    layer = nn.Conv2d(channels, 2, 3, padding=padding)
    nn.check_gradients(layer, x)
    singly = np.concatenate([layer.forward(image[None], TRAINING)[0] for image in x])
    np.testing.assert_allclose(layer.forward(x, TRAINING)[0], singly)


@pytest.mark.parametrize(("side", "stride", "expected"), [(8, 1, (1, 1)), (8, 2, (0, 1)), (7, 2, (1, 1))])
def test_same_padding(side, stride, expected):
    layer = nn.Conv2d(1, 1, 3, stride=stride, padding="SAME")
    assert layer.padding_for(np.zeros((1, side, side, 1))) == (expected, expected)


def test_a_max_pool_tie_goes_to_the_first_in_row_major_order():
    pool = nn.MaxPool2d(2)
    y, cache = pool.forward(np.array([[0.0, 5], [5, 5]]).reshape(1, 2, 2, 1), TRAINING)
    assert y.item() == 5
    assert pool.backward(np.ones_like(y), cache).ravel().tolist() == [0, 1, 0, 0]


def test_relu_has_no_gradient_at_zero_and_keeps_nan():
    y, cache = nn.ReLU().forward(np.array([-1.0, 0, 2, np.nan]), TRAINING)
    np.testing.assert_array_equal(y, [0, 0, 2, np.nan])
    assert nn.ReLU().backward(np.ones(4), cache)[:3].tolist() == [0, 0, 1]


def test_cross_entropy_survives_huge_logits():
    losses, gradient = nn.cross_entropy(np.array([[1e4, 0.0], [0.0, 0.0]]), np.array([1, 0]))
    np.testing.assert_allclose(losses, [1e4, np.log(2)])
    np.testing.assert_allclose(gradient, [[1, -1], [-0.5, 0.5]])


@pytest.mark.parametrize(
    ("options", "mean", "variance"),
    [({}, 0.2, 1.1), ({"unbiased": False}, 0.2, 1.0), ({"unbiased": True, "debias": True}, 2.0, 2.0)],
)
def test_running_statistics_change_only_in_update(options, mean, variance):
    layer = nn.BatchNorm(1, **options)
    layer.initialize(dtype=np.float64)
    y, cache = layer.forward(np.array([[1.0], [3.0]]), TRAINING)
    layer.backward(np.ones_like(y), cache)
    assert (layer.running_mean.data, layer.running_var.data) == (0, 1)
    for buffer in layer.named_buffers().values():
        buffer.update(buffer.observed, 1)
    assert (layer.running_mean.data[0], layer.running_var.data[0]) == pytest.approx((mean, variance))


def test_a_dropout_mask_follows_the_example_the_step_and_the_layer():
    model = nn.Sequential(nn.Dropout(0.25), nn.Dropout(0.25))
    model.initialize()
    first, second = model.layers.values()

    def output(layer, indices, step=1):
        return layer.forward(np.ones((len(indices), 4000)), nn.Context(step=step, indices=np.array(indices)))[
            0
        ]

    np.testing.assert_array_equal(output(first, [3, 7])[1], output(first, [7])[0])
    for other in (output(first, [8]), output(first, [7], step=2), output(second, [7])):
        assert np.mean(other == output(first, [7])) == pytest.approx(0.625, abs=0.03)
    assert output(first, [7]).mean() == pytest.approx(1, abs=0.03)
    assert (first.forward(np.ones((2, 9)), nn.Context(training=False))[0] == 1).all()


def test_values_depend_on_seed_and_name_alone_and_wrapping_changes_no_name():
    plain, wrapped = (
        nn.Sequential(nn.Linear(2, 2), b=nn.Linear(3, 3)),
        nn.Sequential(b=nn.Recompute(nn.Linear(3, 3))),
    )
    values = []
    for model, seed in ((plain, 1), (wrapped, 1), (plain, 2)):
        model.initialize(seed)
        values.append(model.named_parameters()["b.weight"].data)
    assert (values[0] == values[1]).all() and (values[0] != values[2]).all()


def test_truncated_normal():
    cut, rescaled = (
        nn.init.truncated_normal(2, rescale=r)(np.random.default_rng(0), (10**5,)) for r in (False, True)
    )
    assert 3.99 < np.abs(cut).max() <= 4
    assert rescaled.std() == pytest.approx(2, rel=0.01)


def test_float16_conversions_equal_numpys_on_every_value_and_every_tie():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(widen(halves).view(np.uint32), halves.astype(np.float32).view(np.uint32))
    for some in (
        halves[0x400:0x7C00],
        np.r_[halves[:1], halves[1:0x400], halves[0x8000:0x8001]],
        halves[0x8400:0xFC00],
    ):
        # With no infinity, and no subnormal where `widen` samples.
        x = np.zeros((len(some), 499), np.float16)
        x[:, 1] = some
        np.testing.assert_array_equal(widen(x)[:, 1].view("u4"), some.astype("f4").view("u4"))
    exact = halves[:0x7C00].astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    finite = np.concatenate(
        [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)], dtype=np.float32
    )
    special = np.array([65519.9, 65520, 1e30, np.inf, np.nan, 1e-45], np.float32)
    small = np.append(finite[finite < 2**15], np.float32([1e-45, 1e-30]))  # Larger ones are left to NumPy.
    with np.errstate(over="ignore"):
        for x in (small, -small, finite, -finite, special, special[:1]):
            np.testing.assert_array_equal(narrow(x, np.dtype("f2")).view("u2"), x.astype("f2").view("u2"))
            np.testing.assert_array_equal(rounded(x, np.dtype("f2")), x.astype("f2").astype("f4"))


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)])
def test_gradients_that_are_only_rounded_equal_packed_ones(dtype):
    def gradients(*extra):
        inner = nn.Residual(nn.Sequential(nn.ReLU(), nn.Linear(6, 6), nn.GELU()))
        branch = nn.Recompute(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.ReLU(), inner, *extra))
        model = nn.Sequential(nn.Sequential(), nn.Residual(branch))
        model.initialize(dtype=dtype)
        mixed = with_storage(model, dtype)
        x, dy = np.random.default_rng(0).standard_normal((2, 50, 6)).astype(dtype)
        dx = mixed.backward(dy, mixed.forward(x, TRAINING)[1])
        assert dx.dtype == dtype
        return [widen(array).tolist() for array in (dx, *(p.grad for p in model.named_parameters().values()))]

    class Scribbler(nn.Layer):
        """A user's layer, so everything is packed, and the shortcut's dy is safe from it."""

        def forward(self, x, context):
            return x, None

        def backward(self, dy, cache):
            dx, dy[...] = dy.copy(), 0
            return dx

    assert gradients() == gradients(Scribbler())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_equals_its_formula_far_into_both_tails(dtype):
    x = np.append(np.linspace(-12, 12, 70_001), [-1e4, 0, 1e4]).astype(dtype)
    wide, a, b = x.astype(np.float64), (2 / np.pi) ** 0.5, 0.044715
    t = np.tanh(a * (wide + b * wide**3))
    y, cache = nn.GELU().forward(x, TRAINING)
    dx = nn.GELU().backward(np.ones_like(x), cache)
    close = dict.fromkeys(("rtol", "atol"), 32 * np.finfo(dtype).eps)
    assert y.dtype == dx.dtype == dtype
    np.testing.assert_allclose(y, wide * (1 + t) / 2, **close)
    np.testing.assert_allclose(dx, (1 + t + wide * (1 - t * t) * a * (1 + 3 * b * wide**2)) / 2, **close)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)])
def test_mixed_precision_keeps_activations_in_16_bits_and_statistics_in_32(dtype):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3), nn.ReLU())
    model.initialize(dtype=dtype)
    mixed = with_storage(model, dtype)
    y, (linear, (x, mean, variance, _), relu) = mixed.forward(np.eye(5, 4).astype(dtype), TRAINING)
    assert {array.dtype for array in (y, linear, x, relu)} == {dtype}
    assert mean.dtype == variance.dtype == np.float32
    assert mixed.backward(np.ones_like(y), [linear, (x, mean, variance, True), relu]).dtype == dtype
    assert all(p.grad.dtype == p.data.dtype == dtype for p in model.named_parameters().values())
    assert model.layers["1"].bias.grad.tolist() == (y > 0).sum(axis=0).tolist()


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)])
def test_the_16_bit_shortcuts_equal_the_plain_layers_on_every_value(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)[None]
    dy = np.random.default_rng(0).standard_normal(x.shape).astype(dtype)
    layer = nn.Residual(nn.ReLU())
    with np.errstate(all="ignore"):
        y, cache = with_storage(layer, dtype).forward(x, TRAINING)
        plain_y, plain_cache = layer.forward(widen(x), TRAINING)
        np.testing.assert_array_equal(widen(y), widen(plain_y.astype(dtype)))
        dx, plain_dx = with_storage(layer, dtype).backward(dy, cache), layer.backward(widen(dy), plain_cache)
        numbers = ~np.isnan(widen(x))
    np.testing.assert_array_equal(widen(dx)[numbers], plain_dx[numbers])
