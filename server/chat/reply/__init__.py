"""From generated tokens to events.

- generation: RequestBuilder, Reply
- parsing: ReplyParser, message_of, is_whole
- events: Event
"""
