"""Greedy sampling beside transformers' `generate`: in turn, in fp32, on one core, by the process's CPU time."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from transformers import AutoModelForCausalLM

from minitrain import models
from minitrain.interop.huggingface.reading import read_published
from minitrain.interop.huggingface.tokenizer import load_tokenizer

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "My Design in this Book is not to explain the Properties of Light by Hypotheses, but"


def timed(sample: Callable[[], list[int]]) -> tuple[float, list[int]]:
    start = time.process_time()
    tokens = sample()
    return time.process_time() - start, tokens


def compare(name: str, tokens: int, turns: int) -> list[object]:
    """Reading the prompt counts on both sides, and loading the weights on neither."""
    published, prompt = read_published(f"hf:{name}"), load_tokenizer(f"hf:{name}").encode(PROMPT).tolist()
    model, weights, context = published.model(), dict(published.weights()), published.shape["context"]
    module = AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()

    def ours() -> list[int]:
        return list(models.generate(model, weights, prompt, context=context, tokens=tokens, temperature=0))

    def theirs() -> list[int]:
        x, options = (
            torch.tensor([prompt]),
            {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None},
        )
        return module.generate(x, attention_mask=torch.ones_like(x), **options)[0, len(prompt) :].tolist()

    seconds = []
    for _ in range(1 + turns):  # The first turn warms up.
        (our_seconds, our_tokens), (their_seconds, their_tokens) = timed(ours), timed(theirs)
        if our_tokens != their_tokens:
            raise SystemExit(f"the two sides sample different tokens from {name}")
        seconds.append((our_seconds, their_seconds))
    rates = [tokens / statistics.median(side) for side in zip(*seconds[1:], strict=True)]
    ratios = [their_seconds / our_seconds for our_seconds, their_seconds in seconds[1:]]
    return [name, *rates, statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100, help="sampled in each turn (default: 100)")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        rows = [compare(name, args.tokens, args.turns) for name in MODELS]
    print(tabulate(rows, ["model", "tokens/s", "transformers", "ratio", "its range"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
