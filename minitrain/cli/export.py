"""`minitrain export`: write a run's weights as safetensors, in PyTorch's layouts, or a GPT-2 folder."""

import argparse
import sys
from pathlib import Path

from minitrain.cli.outputs import folder_name
from minitrain.interop.export.to_huggingface import asks_for_gpt2, export_gpt2
from minitrain.interop.export.to_safetensors import export
from minitrain.runs.divergence import warn_if_unsound


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument(
        "--to",
        "--out",
        type=folder_name,
        required=True,
        metavar="PATH",
        help="a .safetensors file or, for a gpt run, a folder that transformers loads",
    )
    parser.add_argument("--ema", action="store_true", help="the averaged weights of a run with --ema")
    parser.add_argument("--overwrite", action="store_true", help="replace what is no earlier export")


def run(args: argparse.Namespace) -> int:
    write = export_gpt2 if asks_for_gpt2(args.folder, args.to) else export
    tensors, notes = write(args.folder, args.to, ema=args.ema, overwrite=args.overwrite)
    warn_if_unsound(args.folder)
    values = sum(tensor.size for tensor in tensors.values())
    dtypes = ", ".join(sorted({tensor.dtype.name for tensor in tensors.values()}))
    print(f"Wrote {len(tensors)} tensors, {values:,} values of {dtypes}, to {args.to}")
    for note in notes:
        print(f"minitrain: note: {note}", file=sys.stderr)
    return 0
