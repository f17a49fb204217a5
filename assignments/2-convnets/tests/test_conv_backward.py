from convolutions import CASES, example

from harness.checks import remember
from layers import check_backward, check_keeps_float32

LIKELY = {
    "weight": remember("dW pairs dy with the windows of the padded x, at the same stride as forward."),
    "bias": remember("db sums dy over the examples, the rows and the columns."),
    "dx": "overlapping windows overwrite each other instead of adding, or the padding was not cut off.",
}


@CASES
def test_gradients_match_finite_differences(size, options, corner, pixels):
    check_backward(*example(size, options), LIKELY)


def test_float32_stays_float32():
    check_keeps_float32(*example(3, {"padding": 1}))
