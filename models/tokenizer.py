"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hotzone.models.errors import ModelError

_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_PIECE = 2**16
"""The characters that are tokenised at once. A tokenizer takes hundreds of bytes of memory for each."""
_AROUND = 512
"""The characters on each side of a cut that are tokenised to test it."""
_BREAK = re.compile(r"(?<=\S)\s|(?<=\n)\S|(?<=\w)[^\w\s]")
_BREAKS_TRIED = 32

# A byte-level vocabulary spells printable bytes as themselves, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def load_tokenizer(folder: Path, *, required: bool = True) -> PreTrainedTokenizerFast:
    """Unless one is `required`, a folder with a config alone gets a tokenizer of single bytes."""
    if any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        # Naming this class imports torch, which the readers of this module's other names have no use for.
        return transformers.AutoTokenizer.from_pretrained(folder)
    if required:
        raise ModelError(f"{folder} has no tokenizer.json")
    return byte_tokenizer()


def byte_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE(_BYTE_OF, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_PLAIN_TEMPLATE)


def encode_in_pieces(text: str, encode: Callable[[str, bool], list[int]]) -> Iterator[list[int]]:
    """The tokens of a text of any length, in bounded memory. `encode` is told whether its piece is the first.

    The text is cut only where that changes none of the tokens around the cut. A run of thousands of letters with
    no such place is cut anyway.
    """
    start = 0
    while len(text) - start > 2 * _PIECE:
        stop, resume = _cut(text, start + _PIECE, encode)
        yield encode(text[start:stop], not start)
        start = resume
    yield encode(text[start:], not start)


def _cut(text: str, near: int, encode: Callable[[str, bool], list[int]]) -> tuple[int, int]:
    """Where one piece stops and the next starts. A tokenizer that puts a space before each text is not given that."""
    for match in islice(_BREAK.finditer(text, near, near + _PIECE), _BREAKS_TRIED):
        stop = match.start()
        before, after = text[stop - _AROUND : stop], text[stop : stop + _AROUND]
        whole, left = encode(before + after, False), encode(before, False)
        for skipped in range(1 + after.startswith(" ")):
            if left + encode(after[skipped:], False) == whole:
                return stop, stop + skipped
    return near, near


def encode_raw(tokenizer: PreTrainedTokenizerFast, text: str, *, add_special_tokens: bool) -> Iterator[list[int]]:
    """What `tokenizer.encode` gives, in pieces. Whatever spells a control token becomes one."""

    def encode(piece: str, first: bool) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False, verbose=False)

    bare, wrapped = encode("a", True), tokenizer.encode("a", add_special_tokens=add_special_tokens)
    leading = wrapped.index(bare[0]) if bare else 0
    yield wrapped[:leading]
    yield from encode_in_pieces(text, encode)
    yield wrapped[leading + len(bare) :]


class TokenBytes(dict[int, bytes]):
    """Token to bytes, filled in on demand. A token may be part of a character, so text would not do."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self._special = frozenset(token for token, added in self._added.items() if added.special)

    def as_text(self, token: int) -> bytes:
        """Special tokens are no part of a reply's text."""
        return b"" if token in self._special else self[token]

    def spell(self, tokens: Iterable[int]) -> str:
        return b"".join(self[token] for token in tokens).decode(errors="replace")

    def __missing__(self, token: int) -> bytes:
        self[token] = self._bytes_of(token)
        return self[token]

    def _bytes_of(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token)
        if piece is None:  # embedding tables are often padded beyond the vocabulary
            return b""
        if self._byte_level:
            return piece.encode() if token in self._added else bytes(_BYTE_OF[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoders drop a text's leading space, so decode the piece in second place.
        decoder = self._tokenizer.decoder
        return (decoder.decode(["a", piece])[1:] if decoder else f" {piece}").encode()
