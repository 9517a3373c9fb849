"""Writes a reply as a list of blocks, for the dialects that do."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from hotzone.compression.openai_format import Json
from hotzone.server.api.streaming import Writer
from hotzone.server.chat.reply.events import Arguments, CallStarted, Ended, Event, Reasoning, Reported, Text
from hotzone.server.chat.reply.parsing import is_whole


@dataclass
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWriter(Writer[Event]):
    """For dialects in which a reply is a list of blocks, each opened, filled and closed in turn."""

    named_events = True

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[ContentBlock] = []

    @property
    def whole_blocks(self) -> list[ContentBlock]:
        """Without a call that a limit cut off."""
        return [block for block in self.blocks if block.kind != "call" or is_whole(block.text)]

    @abstractmethod
    def opened(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def extended(self, block: ContentBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> Iterator[Json]: ...

    def feed(self, event: Event) -> Iterator[Json]:
        match event:
            case CallStarted():
                yield from self._open(ContentBlock("call", len(self.blocks), event.id, event.name))
            case Reasoning() | Text() | Arguments():
                kind: Any = {Reasoning: "reasoning", Text: "text", Arguments: "call"}[type(event)]
                if not self.blocks or self.blocks[-1].kind != kind:
                    yield from self._open(ContentBlock(kind, len(self.blocks)))
                self.blocks[-1].parts.append(event.text)
                yield from self.extended(self.blocks[-1], event.text)
            case Ended():
                self.finishes[0] = event.finish
                if not self.blocks:  # clients expect at least one
                    yield from self._open(ContentBlock("text", 0))
                yield from self.closed(self.blocks[-1])
            case Reported():
                self.report = event.report

    def _open(self, block: ContentBlock) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)
