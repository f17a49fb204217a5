"""Write a text's tokens as a .npy file, a part at a time, so that neither has to fit in memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from minitrain.data.text.corpus import kind_of
from minitrain.data.text.from_text import tokens_of_text
from minitrain.data.text.jsonl import read_rows
from minitrain.data.text.masking import tokens_of
from minitrain.data.text.text_data import largest_token
from minitrain.data.text.tokenizing import Tokenizer
from minitrain.errors import UsageError, naming
from minitrain.files import replacing
from minitrain.nn.arrays import Array, DType


def write_tokens(files: list[Path], tokenizer: Tokenizer, vocabulary: int, out: Path) -> int:
    """Returns their number. Rows of text are joined, each with its start and end token."""
    if (kind := kind_of(files)) == "tokens":
        raise UsageError(f"{files[0]} holds tokens already")
    parts = tokens_of_text(files, tokenizer) if kind == "text" else _tokens_of_rows(files, tokenizer)
    dtype, count = np.dtype("<u2" if vocabulary <= 1 << 16 else "<u4"), 0
    with replacing(out) as partial, partial.open("wb") as file:
        _write_header(file, dtype, count)
        for tokens in filter(len, parts):
            largest_token(tokens, vocabulary, files[0], count)
            file.write(tokens.astype(dtype).data)
            count += len(tokens)
        if not count:
            raise UsageError(f"{files[0]} is empty: it holds no text")
        _write_header(file, dtype, count)
    return count


def _tokens_of_rows(files: list[Path], tokenizer: Tokenizer) -> Iterator[Array]:
    for row in (row for path in files for row in read_rows(path)):
        with naming(row.where):
            if row.prompt != "":
                raise UsageError(
                    "a file of tokens cannot mark the answers; give this file to --data as it is"
                )
            yield tokens_of(row, tokenizer)[0]


def _write_header(file: BinaryIO, dtype: DType, count: int) -> None:
    """NumPy pads it so that its length does not depend on `count`."""
    file.seek(0)
    header = {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call, unused-ignore]
