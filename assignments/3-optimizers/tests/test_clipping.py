from harness.checks import expect_close, random, remember
from minitrain.optim.clipping import clip_factor


def test_a_long_gradient_is_cut_to_the_limit():
    limit, norm = sorted(random("norms").uniform(0.1, 9, size=2).tolist())
    suspects = {"nothing is clipped.": norm, "the ratio is upside down.": norm * norm / limit}
    likely = remember("the clipped gradient's norm is exactly `max_norm`.")
    expect_close("The norm after clipping", norm * clip_factor(norm, limit), limit, likely, suspects=suspects)


def test_a_short_gradient_is_left_alone():
    for norm in (0.5, 2.0, 0.0):
        expect_close(
            f"clip_factor({norm}, 2.0)", clip_factor(norm, 2.0), 1, "a short gradient was scaled up."
        )
