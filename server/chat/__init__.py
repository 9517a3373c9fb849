"""One chat turn: from a conversation to a prompt, and from generated tokens to a reply.

- service: Chat
- types: ChatRequest, Constraints, Turn
- preparation: Preparer
- workers: Workers
"""
