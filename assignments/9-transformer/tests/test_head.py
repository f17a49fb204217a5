import numpy as np
from sequences import measured, token_losses

from harness.checks import expect, expect_close, random, remember
from layers import check_backward, check_keeps_float32, output, prepared, slopes
from minitrain import nn


def test_the_head_scores_each_token_by_its_row():
    layer, x = prepared(nn.Unembedding(nn.Embedding(7, 4))), random("x").normal(size=(2, 3, 4))
    want = np.stack([(x * row).sum(axis=2) for row in layer.weight.data], axis=2)
    expect_close("y", output(layer, x), want, remember("token t's score is x times row t of the table."))
    likely = {
        "weight": remember("it sums over all tokens of all windows."),
        "dx": remember("y = x Wᵀ, so W is not transposed here."),
    }
    check_backward(layer, x, likely)
    check_keeps_float32(nn.Unembedding(nn.Embedding(7, 4)), x)


def test_the_loss_and_its_gradient():
    logits, targets = random("logits").normal(size=(2, 3, 5)), random("targets").integers(5, size=(2, 3))
    given, each = logits.copy(), token_losses(logits, targets)
    losses, dlogits = nn.token_cross_entropy(given, targets)
    expect_close("The logits afterwards", given, logits, "they were changed in place.")
    suspects = {"this is the sum over a window's tokens, not the mean.": each.sum(axis=1)}
    expect_close(
        "losses", losses, each.mean(axis=1), remember("there is one for each window."), suspects=suspects
    )
    want = slopes(lambda: token_losses(logits, targets).mean(axis=1).sum(), logits)
    suspects = {
        "the loss is a mean over L tokens, so its gradient is divided by L too.": want * 3,
        "it is divided by the number of windows, which is the trainer's job.": want / 2,
    }
    likely = remember("each token's row is as in `cross_entropy`, with that token's target.")
    expect_close("dlogits", dlogits, want, likely, suspects=suspects, tolerance=1e-5)


def test_the_loss_in_float32_with_large_logits_and_a_large_vocabulary():
    logits = random("logits").normal(0, 300, (2, 8, 3000)).astype(np.float32)
    targets = random("targets").integers(3000, size=(2, 8))
    with np.errstate(all="ignore"):
        (losses, dlogits), _, peak = measured(lambda: nn.token_cross_entropy(logits, targets))
    likely = "exp overflowed, or log was taken of a probability that had rounded to 0."
    expect_close("losses", losses, token_losses(logits, targets).mean(axis=1), likely, tolerance=1e-4)
    expect(dlogits.dtype == np.float32, f"For float32 logits, dlogits is {dlogits.dtype}.")
    problem = f"The loss made {peak / logits.nbytes:.1f} arrays of the logits' size at once; 4 are allowed."
    expect(peak < 4.5 * logits.nbytes, problem, "a one-hot matrix, or temporaries that could be reused.")
