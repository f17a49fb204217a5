"""`minitrain sample RUN|SOURCE`: print a prompt, and a GPT's continuation of it as it is made."""

import argparse
import sys
from itertools import islice

from minitrain import validation
from minitrain.data.text.windows import Tokenizer
from minitrain.errors import UsageError
from minitrain.interop.huggingface.tokenizer import load_tokenizer
from minitrain.models.generation import as_text, attach, continuation
from minitrain.recipes.blueprint import Blueprint
from minitrain.train.init_from import open_weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN|SOURCE", help="a gpt run or its export, a GPT-2 folder, or hf:NAME")
    add("--prompt", default="\n", metavar="TEXT", help="the text to continue (default: a line break)")
    add("--tokens", type=int, default=200, metavar="N", help="how many to add (default: 200)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 takes the likeliest (default: 1)")
    add("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens (default: all)")
    add("--seed", type=int, default=0, metavar="S", help="the same seed gives the same text (default: 0)")
    add("--tokenizer", metavar="SOURCE", help="for a run on token files: a GPT-2 folder, or hf:NAME")


def run(args: argparse.Namespace) -> int:
    validation.whole_number("--tokens", args.tokens, least=0)
    validation.whole_number("--seed", args.seed, least=0)
    validation.amount("--temperature", args.temperature)
    if args.top_k is not None:
        validation.whole_number("--top-k", args.top_k, least=1)

    blueprint = Blueprint.from_source(args.source)
    tokenizer = _tokenizer(args, blueprint)
    prompt = tokenizer.encode(args.prompt).tolist()
    if not prompt:
        raise UsageError("--prompt is empty, and a GPT needs one token to start from")
    if max(prompt) >= blueprint.vocabulary:
        raise UsageError(
            f"the prompt has token {max(prompt)}, and the model knows only {blueprint.vocabulary}"
        )
    model = blueprint.model()
    attach(model, open_weights(args.source, model))

    choice = {"temperature": args.temperature, "top_k": args.top_k, "seed": args.seed}
    tokens = islice(continuation(model, prompt, blueprint.context, **choice), args.tokens)
    print(args.prompt, end="", flush=True)
    for piece in as_text(prompt, tokens, tokenizer.decode):
        print(piece, end="", flush=True)
        if getattr(sys.stdout, "reader_left", False):  # As under `| head`.
            break
    print()
    return 0


def _tokenizer(args: argparse.Namespace, blueprint: Blueprint) -> Tokenizer:
    if args.tokenizer is not None:
        if "characters" in (blueprint.tokenizer or {}):
            raise UsageError(f"{args.source} was trained on characters, so --tokenizer does not apply")
        return load_tokenizer(args.tokenizer)
    if (tokenizer := blueprint.open_tokenizer()) is None:
        raise UsageError(
            f"{args.source} has no tokenizer. Name the one that made its tokens, such as "
            "--tokenizer hf:openai-community/gpt2"
        )
    return tokenizer
