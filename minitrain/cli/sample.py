"""`minitrain sample RUN|SOURCE`: print a language model's continuation of a prompt, or its answer, as it is made."""

import argparse
import sys
from contextlib import suppress

from minitrain import validation
from minitrain.data.text.tokenizing import Tokenizer
from minitrain.errors import UsageError
from minitrain.interop.huggingface.tokenizer import load_tokenizer
from minitrain.models.generation import as_text, generate
from minitrain.recipes.blueprint import Blueprint
from minitrain.train.init_from import open_weights

_SOURCES = "a folder in Hugging Face's format, or hf:NAME"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN|SOURCE", help=f"a gpt or llama run or its export, {_SOURCES}")
    add("--prompt", metavar="TEXT", help="the text to continue (default: a line break)")
    add("--chat", action="store_true", help="send the prompt through the chat template, and print the answer")
    add("--tokens", type=int, default=200, metavar="N", help="the most to add (default: 200)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 takes the likeliest (default: 1)")
    add("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens (default: all)")
    add("--seed", type=int, default=0, metavar="S", help="the same seed gives the same text (default: 0)")
    add("--tokenizer", metavar="SOURCE", help=f"for a run on token files: {_SOURCES}")


def run(args: argparse.Namespace) -> int:
    validation.whole_number("--tokens", args.tokens, least=0)
    validation.whole_number("--seed", args.seed, least=0)
    validation.amount("--temperature", args.temperature)
    if args.top_k is not None:
        validation.whole_number("--top-k", args.top_k, least=1)
    if args.chat and args.prompt is None:
        raise UsageError("--chat needs a --prompt to answer")

    blueprint = Blueprint.from_source(args.source)
    tokenizer = _tokenizer(args, blueprint)
    shown, prompt = _prompt(args, tokenizer)
    if max(prompt) >= blueprint.vocabulary:
        raise UsageError(
            f"the prompt has token {max(prompt)}, and the model knows only {blueprint.vocabulary}"
        )
    model = blueprint.model()
    tokens = generate(
        model,
        open_weights(args.source, model),
        prompt,
        context=blueprint.positions,
        tokens=args.tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        seed=args.seed,
        stop=tokenizer.stop_tokens,
        vocabulary=tokenizer.size,  # The model's may be padded a little beyond that.
    )

    print(shown, end="", flush=True)
    for piece in as_text(prompt, tokens, tokenizer.decode):
        print(piece, end="", flush=True)
        if getattr(sys.stdout, "reader_left", False):  # As under `| head`.
            break
    print()
    return 0


def _tokenizer(args: argparse.Namespace, blueprint: Blueprint) -> Tokenizer:
    if args.tokenizer is not None and "characters" in (blueprint.tokenizer or {}):
        raise UsageError(f"{args.source} was trained on characters, so --tokenizer does not apply")
    tokenizer = load_tokenizer(args.tokenizer) if args.tokenizer else blueprint.open_tokenizer()
    if tokenizer is None:
        raise UsageError(
            f"{args.source} has no tokenizer.json. Name the tokenizer that made its tokens, such as "
            "--tokenizer hf:openai-community/gpt2"
        )
    if 2 * tokenizer.size < blueprint.vocabulary:
        raise UsageError(
            f"the tokenizer of {args.tokenizer or args.source} has {tokenizer.size:,} tokens and the model "
            f"{blueprint.vocabulary:,}, so they do not belong together; name the right one with --tokenizer"
        )
    return tokenizer


def _prompt(args: argparse.Namespace, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """What to print first, and the tokens that the model reads."""
    start = [] if tokenizer.start_token is None else [tokenizer.start_token]
    if args.prompt is None:
        with suppress(UsageError):
            if line_break := tokenizer.encode("\n").tolist():
                return "\n", start + line_break
        first = start or [tokenizer.end_token or 0]  # This vocabulary has no line break.
        return "" if start or tokenizer.end_token is not None else tokenizer.decode(first), first
    if args.chat:
        text = tokenizer.chat_text([{"role": "user", "content": args.prompt}], add_generation_prompt=True)
        shown, prompt = "", tokenizer.encode(text).tolist()
    else:
        shown, prompt = args.prompt, start + tokenizer.encode(args.prompt).tolist()
    if not prompt:
        raise UsageError("--prompt is empty, and this model needs one token to start from")
    return shown, prompt
