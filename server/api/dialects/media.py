"""Puts text in the place of content that a text model cannot take."""

from dataclasses import replace

from hotzone.compression.conversation import ContentPart, Conversation, MediaPart, Message, TextPart
from hotzone.compression.documents import note_for


def as_text(conversation: Conversation) -> Conversation:
    """A document becomes its text, and anything else a note that says what was there.

    An agent sends its history again on every turn, so refusing any of it would end the session. Only a plain question
    about an image is refused, with ConversationError: its sender can act on the error, and no answer would be of use.
    """
    messages = conversation.messages
    roles = [message.role for message in messages[-2:]]
    # Some clients pass on a tool's images in a user's message after its result.
    if roles[-1:] == ["user"] and "tool" not in roles and not conversation.tools:
        unread = tuple(part for part in messages[-1].parts if isinstance(part, MediaPart) and part.text is None)
        Conversation((Message("user", unread),)).require_text()
    return replace(conversation, messages=tuple(map(_with_notes, messages)))


def _with_notes(message: Message) -> Message:
    if all(isinstance(part, TextPart) for part in message.parts):
        return message
    return replace(message, parts=tuple(map(_text, message.parts)))


def _text(part: ContentPart) -> TextPart:
    return TextPart(note_for(part.type) if isinstance(part, MediaPart) and part.text is None else part.text or "")
