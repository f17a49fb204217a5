"""Files of tokens: NumPy's .npy, llm.c's and Lit-GPT's files with their headers, and bare integers."""

import pickletools
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minitrain.errors import RunError, UsageError
from minitrain.nn.arrays import Array, DType

TOKEN_TYPES = ("uint8", "uint16", "uint32", "int32", "int64")

_LLM_C_TYPES = {struct.pack("<i", 20240520): "uint16", struct.pack("<i", 20240801): "uint32"}
_LIT_GPT_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
# A word, as most formats start with, or else zip (torch.save), gzip, Zstandard, xz, HDF5 or a pickle.
_OTHER_FORMAT = re.compile(
    rb"[A-Za-z]{6}|PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|\x89HDF|PAR1|GGUF|\x80[\x04\x05]\x95.{4}\0{4}",
    re.DOTALL,
)
_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class TokenFile:
    """Tokens that stay on disk, and are read a slice at a time."""

    path: Path
    dtype: DType
    offset: int  # Of the first token, in bytes.
    count: int
    version: tuple[int, ...]  # Changes when the file is written or replaced.

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(self.count)
        try:
            offset = self.offset + start * self.dtype.itemsize
            tokens = np.fromfile(self.path, self.dtype, stop - start, offset=offset)
            if _version_of(self.path) == self.version:
                return tokens
        except (FileNotFoundError, ValueError):  # It is gone, or has become shorter.
            pass
        raise RunError(f"{self.path} was changed or removed during the run; put it back, and use --resume")


def open_tokens(path: Path, token_type: str | None = None) -> TokenFile:
    """The bytes decide on the format, not the name. Without a header, the type is `token_type` or uint16."""
    version, size = _version_of(path), path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    if not start:
        raise UsageError(f"{path} is empty: it holds no tokens")
    if header := _header(path, start):
        dtype, offset, count = header
        if token_type not in (None, dtype.name):
            raise UsageError(f"{path} says that it holds {dtype.name}; leave out --token-type {token_type}")
        if offset + count * dtype.itemsize != size:
            raise UsageError(
                f"{path} is damaged: it does not hold the {count:,} tokens that its header claims"
            )
        return TokenFile(path, dtype, offset, count, version)
    dtype = np.dtype(token_type or "uint16").newbyteorder("<")
    if token_type is None and (doubt := _why_not_uint16(start, size)):
        raise UsageError(
            f"{path} does not look like uint16 tokens: {doubt}. If it holds only tokens, say their type with "
            f"--token-type {'|'.join(TOKEN_TYPES)}; otherwise save them with numpy.save"
        )
    if size % dtype.itemsize:
        raise UsageError(f"{path} has {size:,} bytes, which is no whole number of {dtype.name} tokens")
    return TokenFile(path, dtype, 0, size // dtype.itemsize, version)


def nanogpt_characters(tokens: Path) -> str:
    """The characters that the tokens stand for, if nanoGPT left a meta.pkl beside them; otherwise none.

    Unpickling could run code, so this only lists the strings in the file.
    """
    meta = tokens.with_name("meta.pkl")
    if tokens.suffix != ".bin" or not meta.is_file():
        return ""
    try:
        values = [value for _, value, _ in pickletools.genops(meta.read_bytes())]
    except ValueError as error:
        raise UsageError(f"{meta} is damaged: {error}") from error
    return "".join(dict.fromkeys(value for value in values if isinstance(value, str) and len(value) == 1))


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _header(path: Path, start: bytes) -> tuple[DType, int, int] | None:
    """The tokens' type, the place of the first, and their number."""
    if start.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
        try:
            array = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call, unused-ignore]
        except Exception as error:  # Its header parser raises several kinds.
            raise UsageError(f"{path} is not a whole .npy file of tokens: {error}") from error
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise UsageError(
                f"{path} must hold one row of integer tokens, not {array.dtype} values of shape {array.shape}"
            )
        return array.dtype, array.offset, len(array)
    if start[:4] in _LLM_C_TYPES:
        return np.dtype(_LLM_C_TYPES[start[:4]]), 1024, int.from_bytes(start[8:12], "little")
    if start.startswith(b"LITPKDS") and len(start) > 24 and start[15] in _LIT_GPT_TYPES:
        return np.dtype(_LIT_GPT_TYPES[start[15]]), 24, int.from_bytes(start[16:24], "little")
    return None


def _why_not_uint16(start: bytes, size: int) -> str | None:
    if _OTHER_FORMAT.match(start):
        return f"it starts with {start[:8]!r}, which is text or the header of another format"
    if size % 2:
        return f"it has an odd number of bytes, {size:,}"
    values = np.frombuffer(start, "<u2")
    # The upper half of a 32-bit token is 0, or is small where the vocabulary is large.
    small, large = sorted(int(half.max(initial=0)) for half in (values[::2], values[1::2]))
    if size % 4 == 0 and (small == 0 < large or (small < 64 and large >= 4096 and len(values) >= 64)):
        return "every second value is 0 or nearly, as in tokens of 32 or 64 bits"
    if len(values) >= 256 and large > 255 and (values % 256).max() < 128:
        return "its low bytes are all below 128, as in tokens of 8 bits"
    return None
