"""`minitrain data`: download a named data set, show what a path is read as, or turn a text into tokens."""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

from minitrain.cli.common.outputs import claim_file
from minitrain.data import Data, load, load_inputs
from minitrain.data.folders import data_folders
from minitrain.data.images import loading
from minitrain.data.images.named_sets import PUBLISHED, find
from minitrain.data.text import corpus, shakespeare
from minitrain.data.text.writing import write_tokens
from minitrain.errors import UsageError, printable

NAMES = (*loading.NAMES, *corpus.NAMES)
_DOWNLOADED = (*PUBLISHED, "shakespeare")
_CLASSES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    fetch = actions.add_parser("fetch", help="download a data set, unless it is on disk")
    fetch.add_argument("name", choices=NAMES, metavar="NAME", help=", ".join(_DOWNLOADED))
    show = actions.add_parser("show", help="say what a file, folder or name is read as")
    show.add_argument("source", nargs="?", metavar="NAME|PATH", help="as for --data; by default MNIST")
    show.add_argument("--test-data", metavar="PATH", help="the test set, where the source does not hold it")
    show.add_argument("--image-size", type=int, metavar="N", help="resize images to N × N as they are read")
    show.add_argument("--inputs", action="store_true", help="read it as predict does: labels are optional")
    tokenize = actions.add_parser("tokenize", help="write a text as a file of tokens, for --data")
    tokenize.add_argument(
        "source", metavar="NAME|PATH", help='a text, a folder of texts, or .jsonl rows of "text"'
    )
    tokenize.add_argument("--tokenizer", required=True, metavar="SOURCE", help="a model, as for --init-from")
    tokenize.add_argument("--out", required=True, type=Path, metavar="FILE.npy")
    tokenize.add_argument("--overwrite", action="store_true", help="replace the file in --out")
    actions.add_parser("list", help="list the named data sets and where they are")


def run(args: argparse.Namespace) -> int:
    if args.action == "fetch":
        print(_text_line(args.name) if args.name in corpus.NAMES else load(args.name).description)
    elif args.action == "tokenize":
        _tokenize(args)
    elif args.action == "list":
        print(tabulate([(name, _whereabouts(name)) for name in NAMES], headers=("name", "where")))
        print(f"\nData folder: {data_folders()[0]} (set MINITRAIN_DATA to change it)")
    elif args.source in corpus.NAMES:
        if args.inputs or args.test_data is not None or args.image_size is not None:
            raise UsageError(f"{args.source} is a text, and the flags of `data show` are for images")
        print(_text_line(args.source))
    elif args.inputs:
        if args.test_data is not None:
            raise UsageError("--inputs reads one set, so it takes no --test-data")
        print(load_inputs(args.source, image_size=args.image_size).description)
    else:
        _show(load(args.source, test_data=args.test_data, image_size=args.image_size))
    return 0


def _tokenize(args: argparse.Namespace) -> None:
    from minitrain.recipes.blueprint import Blueprint  # Slow to import, and the other actions need no model.

    if args.out.suffix != ".npy":
        raise UsageError(f"--out must end in .npy, as in {args.out.stem}.npy")
    files = corpus.find_corpus(args.source, alone=True)
    if files.test:
        raise UsageError(
            f"{files.source} holds a test set, {files.test[0].name}; tokenize each split by itself"
        )
    claim_file(args.out, args.overwrite)
    model = Blueprint.from_source(args.tokenizer)
    if (tokenizer := model.open_tokenizer()) is None:
        raise UsageError(f"{args.tokenizer} has no tokenizer")
    count = write_tokens(files.train, tokenizer, model.vocabulary, args.out)
    print(f"Wrote {count:,} tokens to {args.out}")


def _text_line(name: str) -> str:
    path = shakespeare.shakespeare() if name == "shakespeare" else corpus.OPTICKS
    text = "".join(corpus.pieces_of([path]))
    return f"{name} ({path}): a text of {len(text):,} characters, {len(set(text))} of them different"


def _whereabouts(name: str) -> str:
    if name not in _DOWNLOADED:
        return "built in"
    try:
        place = shakespeare.on_disk() if name == "shakespeare" else _place_of_images(name)
    except UsageError as error:
        return f"unusable: {error}"
    return str(place or f"not on disk; run: minitrain data fetch {name}")


def _place_of_images(name: str) -> Path | None:
    return located[0] if (located := find(name)) else None


def _show(data: Data) -> None:
    print(data.description)
    print(f"Fingerprint: {data.fingerprint}\n")
    counts = [np.bincount(split.labels, minlength=len(data.class_names)) for split in (data.train, data.test)]
    names = list(map(printable, data.class_names))
    rows = list(zip(range(len(names)), names, *counts, strict=True))
    print(tabulate(rows[:_CLASSES_SHOWN], headers=("label", "class", "train", "test"), disable_numparse=[1]))
    if len(rows) > _CLASSES_SHOWN:
        print(f"... and {len(rows) - _CLASSES_SHOWN:,} more classes")
