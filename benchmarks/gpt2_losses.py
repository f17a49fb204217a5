"""Reproduce the ten losses of llm.c's test with GPT-2 124M under ZeRO-3. Exits with 1 on a miss."""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

import minitrain
from minitrain import models, nn, optim
from minitrain.data.text.shakespeare import shakespeare
from minitrain.interop.huggingface.reading import read_published
from minitrain.interop.huggingface.tokenizer import load_tokenizer

SOURCE = "hf:openai-community/gpt2"
# From test_gpt2.c of https://github.com/karpathy/llm.c, which took them from PyTorch.
EXPECTED = (
    5.270007,
    4.059707,
    3.375123,
    2.800783,
    2.315382,
    1.849029,
    1.394656,
    0.999147,
    0.624080,
    0.376511,
)
BOUND = 1e-3
WINDOWS, LENGTH, END_OF_TEXT = 4, 64, 50256


def first_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """llm.c cuts the text after each blank line, and puts the end-of-text token before each piece."""
    tokenizer, pieces = load_tokenizer(SOURCE), path.read_text(encoding="utf-8").split("\n\n")
    row = np.concatenate(
        [[END_OF_TEXT, *tokenizer.encode(piece + "\n\n")] for piece in pieces[: WINDOWS * LENGTH]]
    )
    row = row[: WINDOWS * LENGTH + 1]
    return row[:-1].reshape(WINDOWS, LENGTH), row[1:].reshape(WINDOWS, LENGTH)


def train(comm: minitrain.Communicator, x: np.ndarray, targets: np.ndarray) -> list[float]:
    """This rank's share of each step's loss."""
    model = models.gpt(**read_published(SOURCE).shape)
    for parameter in model.named_parameters().values():
        parameter.decay = True  # The test decays biases and LayerNorms too.
    engine = minitrain.Engine(model, optim.AdamW(weight_decay=0.01), stage="zero3", comm=comm)
    engine.load_weights(read_published(SOURCE).weights())
    mine, shares = slice(comm.rank, None, comm.size), []
    for _ in EXPECTED:
        logits, cache = engine.forward(x[mine])
        losses, dlogits = nn.token_cross_entropy(logits, targets[mine])
        engine.backward(dlogits / WINDOWS, cache)
        engine.update(lr=1e-4)
        shares.append(float(losses.sum()) / WINDOWS)
    return shares


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4), default=2)
    args = parser.parse_args()
    x, targets = first_batch(shakespeare())
    read_published(SOURCE).weights()  # Downloads them, while no rank is waiting.
    losses = np.sum(minitrain.launch(lambda comm: train(comm, x, targets), ranks=args.ranks), axis=0)
    differences = np.abs(losses - EXPECTED)
    rows = zip(range(1, 11), losses, EXPECTED, differences, strict=True)
    print(tabulate(rows, ("step", "minitrain", "llm.c", "difference"), floatfmt=("", ".6f", ".6f", ".1e")))
    holds = differences.max() <= BOUND
    print("\nok    " if holds else "\nMISSED", f"every loss is within {BOUND:g} of llm.c's")
    return 0 if holds else 1


if __name__ == "__main__":
    raise SystemExit(main())
