"""From a long text to tokens, in a run and with `minitrain data tokenize`."""

import re
import zlib
from pathlib import Path

import numpy as np

from minitrain.cli.main import main
from minitrain.cli.train import main as train_main
from minitrain.data.text import corpus
from minitrain.data.text.tokenizing import Characters
from tests.data.texts import TEXT, load


class Words:
    """Like SentencePiece, it puts a space before a text. A token may span a space or a punctuation mark."""

    longest = 0

    def encode(self, text):
        self.longest = max(self.longest, len(text))
        words = re.findall(r"<\|end\|>| of the| ?\w{1,4}|\s+|.", " " + text)
        return np.array([zlib.crc32(word.encode()) % 9999 for word in words])


def test_a_text_in_pieces_has_the_tokens_of_the_whole(monkeypatch):
    monkeypatch.setattr(corpus, "PIECE", 600)
    text = corpus.OPTICKS.read_text(encoding="utf-8")[:60_000].replace(",", "<|end|>")
    Path("text.txt").write_text(text, encoding="utf-8")
    tokenizer = Words()
    tokens = load("text.txt", vocabulary=9999, tokenizer=lambda: tokenizer).train.tokens
    assert tokenizer.longest < 3_000
    assert tokens.tolist() == tokenizer.encode(text).tolist()


def test_the_command_writes_a_token_file(capsys):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    flags = "--recipe gpt --data text.txt --layers 1 --width 8 --context 4 --steps 0 --out run"
    assert train_main("ddp", flags.split()) == 0
    command = ["data", "tokenize", "text.txt", "--tokenizer", "run", "--out", "tokens.npy"]
    assert main(command) == 0
    assert Characters(load("text.txt").characters).decode(np.load("tokens.npy")) == TEXT
    assert main(command) == 2
    Path("text.txt").write_text("of\nZ")
    assert main([*command, "--overwrite"]) == 2
    assert "text.txt, line 2: 'Z'" in capsys.readouterr().err
    assert len(np.load("tokens.npy")) == len(TEXT)
