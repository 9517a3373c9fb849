"""The wire formats, each with its routes: it reads a body into a request, and writes events back.

- chat_body: ChatBody, respond
- openai_chat: router
- openai_completions: router
- openai_responses: router
- anthropic_messages: router
- media: as_text
- saved: read_request
"""
