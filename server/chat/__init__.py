"""One chat turn: from a conversation to a prompt, and from generated tokens to a reply."""
