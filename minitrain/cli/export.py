"""`minitrain export`: write a run's weights as safetensors, in PyTorch's layouts, or for transformers."""

import argparse
import sys
from pathlib import Path

from minitrain.cli.common.outputs import folder_name
from minitrain.interop.export.to_huggingface import asks_for_a_folder, export_folder
from minitrain.interop.export.to_safetensors import export_file
from minitrain.runs.divergence import warn_if_diverged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument(
        "--to",
        "--out",
        type=folder_name,
        required=True,
        metavar="PATH",
        help="a .safetensors file or, for a language model, a folder that transformers loads",
    )
    parser.add_argument("--ema", action="store_true", help="the averaged weights of a run with --ema")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file, or the model in the folder"
    )


def run(args: argparse.Namespace) -> int:
    write = export_folder if asks_for_a_folder(args.folder, args.to) else export_file
    tensors, notes = write(args.folder, args.to, ema=args.ema, overwrite=args.overwrite)
    warn_if_diverged(args.folder)
    values = sum(tensor.size for tensor in tensors.values())
    dtypes = ", ".join(sorted({tensor.dtype.name for tensor in tensors.values()}))
    print(f"Wrote {len(tensors)} tensors, {values:,} values of {dtypes}, to {args.to}")
    for note in notes:
        print(f"minitrain: note: {note}", file=sys.stderr)
    return 0
