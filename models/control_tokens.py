"""Keeps a client's text from becoming control tokens.

Before the template sees the text, a secret word is put inside anything that spells a marker. What
still spells one afterwards was written by the template. The rest loses the secret again, and goes
to a tokenizer that knows no markers.
"""

import re
import secrets
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from hotzone.models.tokenizer import encode_in_pieces

# Digits come through any template filter unchanged: tojson, upper, repr.
_SECRET = f"7{secrets.randbelow(10**24):024}3"
_HTML_TAG = re.compile(
    "</?(?:a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|su[bp]"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def _is_marker(token: AddedToken) -> bool:
    """Added tokens may also be plain words, runs of white space or, in Gemma, HTML tags. Those stay ordinary."""
    ends = token.content[0] + token.content[-1]
    is_text = len(token.content) == 1 or re.search(r"[\w\s▁]", ends) or _HTML_TAG.fullmatch(token.content)
    return token.special or not is_text


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts, shaped as a trie: some vocabularies have thousands of markers."""
    branches: dict[str, set[str]] = {}
    optional = False
    for text in texts:
        if text:
            branches.setdefault(text[0], set()).add(text[1:])
        else:
            optional = True
    if not branches:
        return "" if optional else "(?!)"
    choices = [re.escape(letter) + _any_of(rests) for letter, rests in branches.items()]
    return choices[0] if len(choices) == 1 and not optional else f"(?:{'|'.join(choices)}){'?' * optional}"


def unescape(text: str) -> str:
    return text.replace(_SECRET, "")


class ControlTokens:
    """A vocabulary's control tokens, such as `<|im_end|>`. A marker is the text that spells one."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._added = {token.content: token for token in added.values() if _is_marker(token)}
        self.ids = {token.content: number for number, token in added.items() if token.content in self._added}
        self._forbidden = frozenset(self.ids.values()) - {tokenizer.unk_token_id}
        self.pattern = re.compile(f"({_any_of(self.ids)})")
        self._starts = re.compile(f"(?={self.pattern.pattern})")
        openings = (marker[:end] for marker in self.ids for end in range(1, len(marker)))
        self._left_open = re.compile(rf"(?:{_any_of(openings)})\Z")
        self._longest = max(map(len, self.ids), default=0)

        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.add_special_tokens([AddedToken(marker, special=True, normalized=False) for marker in self.ids])
        self._plain.encode_special_tokens = True
        # Some tokenizers treat the very start of a text differently. This stands in for the marker before.
        self._plain.add_tokens([AddedToken(_SECRET, normalized=False)])

    def escape(self, text: str, spared: Callable[[re.Match[str]], bool] | None = None) -> str:
        cuts = []
        if self.pattern.search(text):
            cuts = [match.start() + 1 for match in self._starts.finditer(text) if not (spared and spared(match))]
        # What the template puts next could complete a marker that the text leaves open.
        end = len(text.rstrip())
        if self._left_open.search(text, max(0, end - self._longest), end):
            cuts = sorted([*cuts, end])
        if not cuts:
            return text
        return _SECRET.join(text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True))

    def growth(self, text: str) -> int:
        """About how many characters escaping would add."""
        return len(_SECRET) * sum(1 for _ in self.pattern.finditer(text))

    def escape_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape_key(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_json(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value

    def _escape_key(self, key: str) -> str:
        """Some templates write a schema's keys as tags, and so add the brackets themselves."""
        if f"<{key}>" in self.ids or f"</{key}>" in self.ids or ">" in key:
            return key[:1] + _SECRET + self.escape(key[1:])
        return self.escape(key)

    def encode(self, rendered: str, encode_text: Callable[[str, bool], Iterable[int]] | None = None) -> "array[int]":
        """Tokens for a template's output. `encode_text` can put a cache in front of the method of that name."""
        encode_text = encode_text or self.encode_text
        parts = self.pattern.split(rendered)  # text, marker, text, ..., text
        tokens = array("I")
        for index in range(0, len(parts), 2):
            text, last = parts[index], index + 1 == len(parts)
            if index and self._added[parts[index - 1]].rstrip:
                text = text.lstrip()
            if not last and self._added[parts[index + 1]].lstrip:
                text = text.rstrip()
            if text:
                tokens.extend(encode_text(text, index == 0))
            if not last:
                tokens.append(self.ids[parts[index + 1]])
        return tokens

    def encode_text(self, text: str, first: bool = False) -> "array[int]":
        """Ordinary tokens only, whatever the text spells. `first` says that it starts the prompt."""
        return array("I", chain.from_iterable(self.pieces(text, first)))

    def pieces(self, text: str, first: bool = False) -> Iterator[list[int]]:
        """The same tokens, a bounded number at a time."""
        return encode_in_pieces(unescape(text), lambda piece, leading: self._encode_piece(piece, first and leading))

    def _encode_piece(self, text: str, first: bool) -> list[int]:
        source = text if first else _SECRET + text
        tokens = self._plain.encode_batch_fast([source], add_special_tokens=False)[0].ids[not first :]
        if self._forbidden.isdisjoint(tokens):
            return tokens
        return [part for token in tokens for part in (self._spell_out(token) if token in self._forbidden else [token])]

    def count(self, text: str) -> int:
        return sum(map(len, self.pieces(text)))

    def _spell_out(self, marker: int) -> list[int]:
        """For vocabularies whose merges can reach a marker."""
        return [
            piece.id for letter in self._plain.id_to_token(marker) or "" for piece in self._plain.model.tokenize(letter)
        ]
