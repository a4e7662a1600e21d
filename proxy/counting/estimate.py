"""A token count with no vocabulary, from a text's words, runs and scripts.

Every step is a linear pass in C. The weights are a least-squares fit to the vocabularies of Llama 3, Llama 4, Qwen and
Mistral (Tekken), on prose in many languages, source code and JSON.
"""

import re
import string
from collections.abc import Iterable, Sequence

from proxy.counting.tokenizer import Tokenizer

# Vocabularies have long tokens for indentation and rules, so a run costs far less than its characters would.
_RUN = re.compile(rb"  +|\n\n+|\t\t+|([!-/:-@\[-`{-~])\1\1+")
_TOKENS_PER_RUN = 0.9
_SPACES_PER_TOKEN = 64
_MARKS_PER_TOKEN = 24

# A character's class is told by its first byte in UTF-8.
_CLASSES: dict[str, Iterable[int]] = {
    "a": string.ascii_lowercase.encode(),
    "A": string.ascii_uppercase.encode(),
    "0": string.digits.encode(),
    " ": b" ",
    "\n": b"\n\r\t",
    "l": range(0xC2, 0xCE),  # accented Latin
    "g": range(0xCE, 0xD0),  # Greek
    "c": range(0xD0, 0xD4),  # Cyrillic
    "h": range(0xD4, 0xD8),  # Armenian and Hebrew
    "r": range(0xD8, 0xE0),  # Arabic
    "i": [0xE0],  # Indic scripts and Thai
    "v": [0xE1],  # Vietnamese, Georgian, Ethiopic, Khmer
    "s": [0xE2, 0xEE, 0xEF],  # symbols and full-width forms
    "k": [0xE3],  # kana
    "z": range(0xE4, 0xEA),  # Han
    "o": range(0xEA, 0xEE),  # Hangul
    "e": range(0xF0, 0xF5),  # emoji and rare scripts
}
_CLASS_OF_BYTE = {byte: ord(name) for name, members in _CLASSES.items() for byte in members}
_TO_CLASSES = bytes(_CLASS_OF_BYTE.get(byte, ord(".")) for byte in range(256))
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

# Tokens for each occurrence of a sequence of classes.
_WEIGHTS = {
    b"a": 0.25,
    b".": 0.7,
    b"0": 0.7,
    b"z": 1,
}


class Estimate(Tokenizer):
    name = "an estimate"

    def count(self, texts: Sequence[str]) -> list[int]:
        return [estimate(text) for text in texts]


def estimate(text: str) -> int:
    if not text:
        return 0
    data = text.encode("utf-8", "replace")
    rest, runs = _RUN.subn(b" ", data)
    spaces = data.count(b" ") - rest.count(b" ") + runs
    marks = len(data) - len(rest) + runs - spaces
    tokens = runs * _TOKENS_PER_RUN + spaces / _SPACES_PER_TOKEN + marks / _MARKS_PER_TOKEN
    classes = b" " + rest.translate(_TO_CLASSES, _CONTINUATION_BYTES)
    tokens += sum(weight * classes.count(pattern) for pattern, weight in _WEIGHTS.items() if pattern[0] in classes)
    return max(1, round(tokens))
