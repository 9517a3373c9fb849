"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hotzone.models.errors import ModelError

_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# A byte-level vocabulary spells printable bytes as themselves, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def load_tokenizer(folder: Path, *, required: bool = True) -> PreTrainedTokenizerFast:
    """Unless one is `required`, a folder with a config alone gets a tokenizer of single bytes."""
    if any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return AutoTokenizer.from_pretrained(folder)
    if required:
        raise ModelError(f"{folder} has no tokenizer.json")
    return byte_tokenizer()


def byte_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE(_BYTE_OF, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_PLAIN_TEMPLATE)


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
