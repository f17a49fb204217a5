"""Greedy sampling beside transformers' `generate`: in turn, in fp32, on one core, by the process's CPU time."""

import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from minitrain import models
from minitrain.interop.huggingface.reading import read_published
from minitrain.interop.huggingface.tokenizer import load_tokenizer

PROMPT = "My Design in this Book is not to explain the Properties of Light by Hypotheses, but"


def timed(sample: Callable[[], list[int]]) -> tuple[float, list[int]]:
    start = time.process_time()
    tokens = sample()
    return time.process_time() - start, tokens


def seconds_in_turn(name: str, tokens: int, turns: int) -> list[tuple[float, float]]:
    """Ours and theirs. Reading the prompt counts on both sides, and loading the weights on neither."""
    torch.set_num_threads(1)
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
    return seconds[1:]
