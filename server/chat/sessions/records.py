"""One scope's records, as Python values. Each is named by a hash of the conversation that it is about."""

import hashlib
import json
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal

from hotzone.compression.conversation import Message, Role, Tool, ToolCall
from hotzone.compression.memos import Memos
from hotzone.server.cache.hashing import Scope, root_hash
from hotzone.server.chat.sessions.database import Record, RecordDatabase
from hotzone.server.chat.sessions.outline import Generated, Outline, PastTurn

type Link = Literal["dialogue", "seen in"]
"""How a name leads to turns: it is the hash of their messages but the system prompt, or of one of their messages."""
type ToolSet = Literal["tool", "tools"]
"""Whether a name is the hash of one definition, or of all that a request had."""

_ROLES: tuple[Role, ...] = ("system", "user", "assistant", "tool")  # A role is stored as its place here.
_HASH_BYTES = 16
_CHUNK_BYTES = 256
_USUAL_DISTANCE = 8
"""A conversation's last record is seldom more messages back than this, so those are asked for first."""
_CHAIN = """
WITH RECURSIVE chain AS (
    SELECT record, parent, data, 0 AS depth FROM chunks WHERE record = ?
    UNION ALL SELECT chunks.*, depth + 1 FROM chunks JOIN chain ON chunks.record = chain.parent
) SELECT json_group_array(json_array(depth, record, parent, hex(data))) FROM chain
"""


class Records:
    """A view for one turn. Its `put` methods take effect at the end of a `writing` block.

    Each turn has a list of messages and of levels that starts with the previous turn's. Such a list is stored as a
    chain of chunks, each named by all the bytes up to its end, so a conversation's turns share all but their tails.
    """

    def __init__(self, database: RecordDatabase, model: str, scope: Scope, memos: Memos) -> None:
        """A view whose memos are read-only refreshes no record either."""
        self._database, self._api_key, self._memos = database, scope.api_key, memos
        self._root, self._clearings = root_hash(model, scope), database.clearings[scope.api_key]
        self._unwritten: list[Record] = []
        self._now = time.time()

    def _id(self, kind: str, name: bytes) -> int:
        digest = hashlib.blake2b(name, digest_size=8, key=self._root, person=kind.encode()).digest()
        return int.from_bytes(digest, "little", signed=True)

    def _touch(self, ids: Iterable[int]) -> None:
        if not self._memos.read_only:
            self._database.touch(ids, self._now)

    def _row(self, table: str, id: int) -> Any:
        """The values of a record that has one row, or None."""
        for row in self._database.select(f"SELECT * FROM {table} WHERE record = ?", id):
            self._touch([id])
            return row[1:]
        return None

    def _put(self, table: str, id: int, *rows: Sequence[object]) -> None:
        self._unwritten.append(Record(table, id, rows))

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._now = time.time()
        yield
        records = self.take_unwritten()
        if records and not self._memos.read_only:
            self._database.write(self._api_key, records, self._now, clearings=self._clearings)

    def take_unwritten(self) -> list[Record]:
        records, self._unwritten = self._unwritten, []
        return records

    def known(self, kind: str, names: Sequence[bytes]) -> Iterator[bytes]:
        """Those of the names that have a record of this kind, from the last to the first."""
        for part in (names[-_USUAL_DISTANCE:], names[:-_USUAL_DISTANCE]):
            by_id = {self._id(kind, name): name for name in reversed(part)}
            existing = self._database.existing(list(by_id))
            yield from (name for id, name in by_id.items() if id in existing)

    def _put_chain(self, data: bytes) -> list[int]:
        """Stores the full chunks of `data`, and returns their ids."""
        ids, hasher = [], hashlib.sha256()
        for end in range(_CHUNK_BYTES, len(data) + 1, _CHUNK_BYTES):
            hasher.update(data[end - _CHUNK_BYTES : end])
            ids.append(self._id("chunk", hasher.digest()))
        existing = self._database.existing(ids)
        self._touch(existing)
        for index, (parent, id) in enumerate(zip([None, *ids], ids, strict=False)):
            if id not in existing:
                self._put("chunks", id, (parent, data[index * _CHUNK_BYTES :][:_CHUNK_BYTES]))
        return ids

    def _chain(self, chunk: int | None, tail: bytes) -> bytes | None:
        """None if a chunk has been evicted."""
        if chunk is None:
            return tail
        rows = self._database.select(_CHAIN, chunk)
        chunks = sorted(json.loads(rows[0][0]), reverse=True) if rows else []
        if not chunks or chunks[0][2] is not None:
            return None
        self._touch(id for _, id, _, _ in chunks)
        return bytes.fromhex("".join(data for *_, data in chunks)) + tail

    def levels(self, prefixes: Sequence[bytes]) -> bytes:
        """The levels of the longest prefix that has been given to the model. `prefixes[n]` names n messages."""
        for name in self.known("levels", prefixes):
            if (row := self._row("levels", self._id("levels", name))) and (levels := self._chain(*row)):
                return levels[: prefixes.index(name)]
        return b""

    def put_levels(self, levels: bytes, prefixes: Mapping[bytes, int]) -> None:
        """Each prefix comes with its number of messages."""
        chain = self._put_chain(levels)
        for name, length in prefixes.items():
            self._put("levels", self._id("levels", name), _reference(chain, levels, length))

    def tools(self, kind: ToolSet, name: bytes) -> tuple[Tool, ...]:
        row = self._row("tools", self._id(kind, name))
        return tuple(json.loads(row[0])) if row else ()

    def put_tools(self, kind: ToolSet, name: bytes, tools: Sequence[Tool]) -> None:
        self._put("tools", self._id(kind, name), [json.dumps(tools)])

    def links(self, kind: Link, name: bytes) -> list[bytes]:
        """The names of turns."""
        row = self._row("links", self._id(kind, name))
        return _split(row[0], _HASH_BYTES) if row else []

    def put_links(self, kind: Link, name: bytes, turns: Iterable[bytes]) -> None:
        self._put("links", self._id(kind, name), [b"".join(turns)])

    def date(self, name: bytes) -> datetime | None:
        row = self._row("dates", self._id("date", name))
        return datetime.fromisoformat(row[0]) if row else None

    def put_date(self, name: bytes, began: datetime) -> None:
        self._put("dates", self._id("date", name), [began.isoformat()])

    def turn(self, name: bytes) -> PastTurn | None:
        if not (row := self._row("turns", self._id("turn", name))):
            return None
        messages, levels, tools = (self._chain(*row[start : start + 2]) for start in (0, 2, 4))
        if messages is None or levels is None or tools is None:
            return None
        replies, conversation, retrieves, prompt_tokens, prompt_digest, stem_digest, forms_digest, ended_at = row[6:]
        entries = _split(messages, 1 + _HASH_BYTES)
        return PastTurn(
            outline=Outline(_read_hashes(tools), [one[1:] for one in entries], [_ROLES[one[0]] for one in entries]),
            levels=levels,
            retrieves=bool(retrieves),
            prompt_tokens=prompt_tokens,
            prompt_digest=prompt_digest,
            conversation=conversation,
            replies={bytes.fromhex(reply): tokens for reply, tokens in json.loads(replies).items()},
            ended_at=ended_at,
            stem_digest=stem_digest,
            forms_digest=forms_digest,
        )

    def put_turn(self, name: bytes, turn: PastTurn) -> None:
        outline, row = turn.outline, list[object]()
        pairs = zip(outline.roles, outline.messages, strict=True)
        messages = b"".join(bytes([_ROLES.index(role)]) + message for role, message in pairs)
        tools = json.dumps({tool: digest.hex() for tool, digest in outline.tools.items()}).encode()
        for data in (messages, turn.levels, tools):
            row += _reference(self._put_chain(data), data, len(data))
        row += json.dumps({reply.hex(): tokens for reply, tokens in turn.replies.items()}), turn.conversation
        row += turn.retrieves, turn.prompt_tokens, turn.prompt_digest, turn.stem_digest, turn.forms_digest
        self._put("turns", self._id("turn", name), [*row, turn.ended_at])

    def replies(self, names: Iterable[bytes]) -> dict[bytes, tuple[Generated, ...]]:
        """Those of the names that are replies of ours, each with its rounds."""
        by_id, found = {self._id("reply", name): name for name in names}, {}
        existing = self._database.existing(list(by_id))
        self._touch(existing)
        for id in existing:
            if not (rounds := self._memos.get("reply", id)):
                rows = self._database.select("SELECT * FROM replies WHERE record = ? ORDER BY round", id)
                rounds = self._memoise(id, tuple(_read_round(*row[2:]) for row in rows))
            if rounds:
                found[by_id[id]] = rounds
        return found

    def put_reply(self, name: bytes, rounds: Sequence[Generated]) -> None:
        id = self._id("reply", name)
        self._put("replies", id, *((number, *_round_row(one)) for number, one in enumerate(rounds)))
        self._memoise(id, tuple(rounds))

    def _memoise(self, id: int, rounds: tuple[Generated, ...]) -> tuple[Generated, ...]:
        texts = (message.size for one in rounds for message in (one.message, *one.results))
        self._memos.put("reply", id, value=rounds, size=4 * sum(texts) + 1000 * len(rounds))
        return rounds


def _reference(chain: list[int], data: bytes, length: int) -> tuple[int | None, bytes]:
    """The first `length` bytes of `data`, as the last of their full chunks and what follows it."""
    full = length // _CHUNK_BYTES
    return chain[full - 1] if full else None, data[full * _CHUNK_BYTES : length]


def _split(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def _read_hashes(text: bytes) -> dict[str, bytes]:
    return {name: bytes.fromhex(digest) for name, digest in json.loads(text).items()}


def _round_row(one: Generated) -> tuple[object, ...]:
    messages = [
        [message.role, message.content, message.reasoning, message.tool_call_id]
        + [[call.id, call.name, call.arguments] for call in message.tool_calls]
        for message in (one.message, *one.results)
    ]
    return json.dumps(messages), one.offset, one.prompt_digest, one.tokens.tobytes(), one.tail, one.text


def _read_round(messages: str, offset: int, prompt_digest: bytes, tokens: bytes, tail: str, text: str) -> Generated:
    reply, *results = (
        Message.of(role, content, reasoning=reasoning, tool_call_id=id, tool_calls=tuple(ToolCall(*c) for c in calls))
        for role, content, reasoning, id, *calls in json.loads(messages)
    )
    return Generated(reply, offset, prompt_digest, array("I", tokens), tail, text, tuple(results))
