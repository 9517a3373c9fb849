"""Puts each tool result behind its call. Most templates write no ids, so only its place says which call it answers."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from hotzone.compression.conversation import Message, ToolCall

NO_RESULT = "[this call has no result]"
_QUOTED_ARGUMENTS = 200  # characters


class _Round:
    """Replies in a row, and the other messages up to the next reply.

    A request ends before a reply, so moving messages within a round never changes the prompt of an earlier turn.
    """

    def __init__(self, replies: list[Message], rest: list[Message], earlier: dict[str, ToolCall]) -> None:
        """`earlier` holds the calls of the rounds before this one, by id."""
        self.replies = replies
        self.calls = [(place, call) for place, reply in enumerate(replies) for call in reply.tool_calls]
        self.results: dict[int, Message] = {}
        """By the place of their call in `calls`."""
        waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
        for number, (place, call) in enumerate(self.calls):
            same = waiting[call.id]
            if same and self.calls[same[0]][0] != place:  # An id that is used again means its latest call.
                same.clear()
            same.append(number)
        unnamed = []
        for message in rest:
            if message.role == "tool" and (same := waiting.get(message.tool_call_id, deque())):
                self.results[same.popleft()] = message
            else:
                unnamed.append(message)
        # Some clients send no ids, or ids of their own making. Their results go by order.
        last = len(replies) - 1
        free = deque(n for n, (place, _) in enumerate(self.calls) if place == last and n not in self.results)
        self.others: list[Message] = []
        for message in unnamed:
            is_known = message.tool_call_id and (message.tool_call_id in earlier or message.tool_call_id in waiting)
            if message.role == "tool" and free and not is_known:
                self.results[free.popleft()] = message
            else:
                self.others.append(message)


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[_Round, dict[str, ToolCall]]]:
    """Each round, with all calls so far by their ids."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message.role == "assistant")]
    if runs and runs[0][0].role != "assistant":
        runs.insert(0, [])
    calls: dict[str, ToolCall] = {}
    for replies, rest in zip(runs[::2], [*runs[1::2], []], strict=False):
        one = _Round(replies, rest, calls)
        calls |= {call.id: call for _, call in one.calls if call.id}
        yield one, calls


def in_order_of_calls(messages: Sequence[Message]) -> tuple[Message, ...]:
    """The same messages, with results straight after their calls and in the same order."""
    return tuple(
        message
        for one, _ in _rounds(messages)
        for message in (*one.replies, *(one.results[number] for number in sorted(one.results)), *one.others)
    )


def paired(messages: Sequence[Message]) -> Iterator[Message]:
    """Messages in which a reply is followed by one result for each of its calls, in order, or by none at all.

    Any other result follows no call, or becomes a user's message that says what it answers.
    """
    for one, known in _rounds(messages):
        # Some clients send each of several parallel calls as a reply of its own.
        first = one.calls[min(one.results)][0] if one.results else len(one.replies)
        yield from one.replies[:first]
        if one.results:
            yield _as_one(one.replies[first:])
        for number, (place, call) in enumerate(one.calls):
            if place >= first:
                result = one.results.get(number) or Message.of("tool", NO_RESULT)
                yield result if result.tool_call_id == call.id else replace(result, tool_call_id=call.id)
        for message in one.others:
            late = known.get(message.tool_call_id or "")
            yield _labelled(message, late) if message.role == "tool" and (late or one.calls) else message


def _as_one(replies: list[Message]) -> Message:
    if len(replies) == 1:
        return replies[0]
    return Message.of(
        "assistant",
        "\n\n".join(reply.content for reply in replies if reply.content),
        reasoning="\n\n".join(reply.reasoning for reply in replies if reply.reasoning) or None,
        tool_calls=tuple(call for reply in replies for call in reply.tool_calls),
    )


def _labelled(result: Message, call: ToolCall | None) -> Message:
    if call is None:
        return Message.of("user", f"The result of another tool call:\n{result.content}")
    arguments = call.arguments[:_QUOTED_ARGUMENTS] + "..." * (len(call.arguments) > _QUOTED_ARGUMENTS)
    return Message.of("user", f"A result of the earlier call {call.name}({arguments}):\n{result.content}")
