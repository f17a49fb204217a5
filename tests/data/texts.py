"""A small text and its like in tokens, and how the tests load them."""

import numpy as np

from minitrain.data.text.loading import load_text
from minitrain.data.text.tokenizing import Characters

TEXT = "Phænomena of Light,\nand 𝄞 of Colours.\n" * 3
TOKENS = np.arange(109) * 600


def load(source, test=None, context=4, **known):
    return load_text(source, test, context, **known)


def read_back(text, windows):
    return Characters(text.characters).decode(np.concatenate([x for x, _ in windows]))
