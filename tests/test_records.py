"""What is remembered between turns: for each key apart, and in room that grows only with the conversation."""

import sqlite3
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotzone.compression.conversation import Message, ToolCall, digest
from hotzone.compression.memos import MemoStore
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.policy import Policy
from hotzone.models.tokenizer import byte_tokenizer
from hotzone.server.cache.hashing import Scope
from hotzone.server.chat.preparation import Preparer
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.sessions.database import RecordDatabase
from hotzone.server.chat.sessions.outline import Generated, Outline, PastTurn
from hotzone.server.chat.sessions.records import Records
from hotzone.server.chat.sessions.store import SessionStore
from hotzone.server.chat.types import ChatRequest
from support import agent_session

HASHES = st.binary(min_size=16, max_size=16)
TEXT = st.text(max_size=20)


def records_of(database, key=None, salt=None, model="model"):
    return Records(database, model, Scope(key, salt), MemoStore().of())


def reply(text):
    return (Generated(Message.of("assistant", text), 0, b"", array("I"), "", text),)


def remember(database, key, number, size=1000):
    with (records := records_of(database, key)).writing():
        records.put_reply(digest(str(number)), reply("x" * size))


def remembered(database, key, count):
    names = [digest(str(number)) for number in range(count)]
    return sorted(map(names.index, records_of(database, key).replies(names)))


@given(
    st.lists(
        st.tuples(HASHES, st.sampled_from(["system", "user", "assistant", "tool"]), st.integers(0, 4)), max_size=40
    ),
    st.sampled_from([1, 9]),
    st.dictionaries(TEXT, HASHES),
    st.lists(st.builds(ToolCall, TEXT, TEXT, TEXT), max_size=2),
    TEXT,
)
def test_a_record_is_read_as_it_was_written_and_only_in_its_scope(messages, times, tools, calls, text):
    hashes, roles, levels = ([message[n] for message in messages * times] for n in range(3))
    turn = PastTurn(Outline(tools, hashes, roles), bytes(levels), True, 7, b"p", "id", {b"r": 3}, 1.5, b"s", b"f")
    message = Message.of("assistant", text, reasoning=text or None, tool_calls=tuple(calls))
    rounds = (
        Generated(message, 5, b"d", array("I", [1, 2**31]), text, text, (Message.of("tool", text, tool_call_id="1"),)),
    ) * 2
    database = RecordDatabase()
    with (records := records_of(database, "key", "salt")).writing():
        records.put_turn(b"name", turn)
        records.put_reply(b"name", rounds)
    again = records_of(database, "key", "salt")
    assert (again.turn(b"name"), again.replies([b"name"])) == (turn, {b"name": rounds})
    for other in (("key", None), (None, "salt"), ("key", "salt", "another model")):
        assert records_of(database, *other).turn(b"name") is None


def test_a_key_that_floods_loses_only_its_own_least_recently_used():
    database = RecordDatabase(quota=10_000)
    remember(database, "a", 0)
    for number in range(30):
        remember(database, "b", number)
        remembered(database, "b", 1)
    assert (remembered(database, "a", 1), remembered(database, "b", 30)) == ([0], [0, 27, 28, 29])


def test_under_a_shared_limit_the_key_that_has_most_gives_way():
    database = RecordDatabase(limit=20_000)
    for key, count in (("a", 2), ("b", 30), ("c", 2)):
        for number in range(count):
            remember(database, key, number)
    assert [len(remembered(database, key, 30)) for key in "abc"] == [2, 5, 2]


def test_a_turn_from_before_a_clear_adds_nothing_and_no_text_is_left_in_the_files(tmp_path):
    database = RecordDatabase(tmp_path / "records")
    remember(database, "a", 0)
    late = records_of(database, "a")
    database.clear("a")
    with late.writing():
        late.put_reply(digest("1"), reply("x" * 1000))
    assert not remembered(database, "a", 2)
    assert not any(b"xxxx" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("mode", [Mode.CACHE, Mode.TOKEN])
def test_each_turn_of_a_long_conversation_adds_about_as_much_as_an_early_one(mode):
    store = SessionStore()
    preparer = Preparer(ChatTemplate(byte_tokenizer()), store, mode=mode, policy=Policy())
    messages, sizes = agent_session(*((f"echo {n}", str(n)) for n in range(240))), []
    for end in range(2, len(messages), 2):
        turn = preparer.prepare(ChatRequest(read_conversation(messages[:end])))
        assert end == 2 or (turn.plan.hot_messages, len(turn.previous.outline.messages)) == (end - 2, end - 2)
        preparer.finalize(turn)
        sizes += store.database.select("SELECT size FROM owners")[0]
    assert sizes[-1] - sizes[-61] < 1.3 * (sizes[80] - sizes[20])


def test_looking_for_expired_records_reads_an_index_and_not_the_table():
    database, steps = RecordDatabase(), []
    for number in range(300):
        remember(database, None, number, size=1)
    sqlite3.Connection.set_progress_handler(database._connection, lambda: steps.append(1), 1)
    database.expire(used_before=0)
    assert 0 < len(steps) < 50


@pytest.mark.parametrize("first", ["write", "clear"])
def test_a_database_that_is_damaged_deep_inside_is_started_anew(tmp_path, first):
    database = RecordDatabase(file := tmp_path / "records")
    for number in range(300):
        remember(database, "a", number)
    database.close()
    with file.open("r+b") as opened:
        opened.seek(3 * 4096)
        opened.write(b"\xff" * 6 * 4096)
    database = RecordDatabase(file)
    database.clear("a") if first == "clear" else remember(database, "a", 0)
    assert not any(b"xxxx" in file.read_bytes() for file in tmp_path.iterdir())
    remember(database, "a", 1)
    assert len(remembered(database, "a", 300)) == 1
