"""The tuned kernels give what the plain formulas do."""

import ml_dtypes
import numpy as np
import pytest

from minitrain import nn
from minitrain.nn.kernels.finite import is_finite
from minitrain.nn.kernels.half import positive_part, where_positive
from minitrain.nn.mixed_precision import with_storage


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_relu_on_the_bits_of_every_16_bit_float(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide, y = x.astype(np.float32), positive_part(x)
        np.testing.assert_array_equal(y.astype(np.float32), np.maximum(wide, 0))
    numbers = ~np.isnan(wide)
    assert (where_positive(y, np.full_like(wide, 3))[numbers] == 3 * (wide[numbers] > 0)).all()


@pytest.mark.parametrize(("value", "finite"), [(0, True), (3e38, True), (-np.inf, False), (np.nan, False)])
def test_a_square_that_overflows_is_not_taken_for_an_infinite_value(value, finite):
    values = np.ones(1001, np.float32)
    values[-1] = value
    assert is_finite(values) is finite


def test_swiglu_over_several_blocks_and_far_from_zero():
    x = np.random.default_rng(0).normal(size=(3, 70, 1000)) * np.logspace(-2, 3, 70)[:, None]
    gate, up = np.split(x, 2, axis=-1)
    s = (1 + np.tanh(gate / 2)) / 2
    y, cache = nn.SwiGLU().forward(x, nn.Context())
    dx = np.concatenate([up * s * (1 + gate * (1 - s)), gate * s], axis=-1)
    np.testing.assert_allclose(y, gate * s * up, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(nn.SwiGLU().backward(np.ones_like(y), cache), dx, rtol=1e-9, atol=1e-9)


def test_swiglu_keeps_no_more_than_its_16_bit_input():
    x = np.ones((2, 3, 8), np.float16)
    assert with_storage(nn.SwiGLU(), x.dtype).forward(x, nn.Context())[1].nbytes == x.nbytes
