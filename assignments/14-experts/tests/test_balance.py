import numpy as np

from harness.checks import expect_close, random, remember
from minitrain.nn.experts import balance_slope


def test_the_slope():
    for tokens, experts, active, balance in (10, 4, 1, 1.0), (3, 4, 2, 0.01), (37, 6, 3, 0.2):
        load = random("load", tokens).multinomial(tokens * active, [1 / experts] * experts)
        want = balance * experts * load / (tokens * active) / tokens
        suspects = {
            "f is a share of the tokens, and not of the T·k choices.": want * active,
            "P is taken as a mean over the choices, and not over the tokens.": want / active,
            "P is a mean over the tokens, so each token has only 1/T of it.": want * tokens,
            "the factor E is missing.": want / experts,
        }
        rule = remember("the term is balance · E · Σ f·P, and f counts as a constant.")
        expect_close("The slope", balance_slope(load, active, balance), want, rule, suspects=suspects)


def test_an_even_load_gives_a_term_of_balance():
    slope = balance_slope(np.full(8, 25), 2, 0.5)
    expect_close("The term for 100 tokens with p = 1/8", np.sum(slope * 100 / 8), 0.5)
