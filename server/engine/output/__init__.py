"""From sampled tokens to outputs.

- request_state: RequestState
- acceptance: accept_tokens
- grammar: GrammarCompiler
- outbox: Outbox
"""
