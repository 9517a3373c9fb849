"""The measurements behind `hotzone bench`, `replay` and `eval`.

- speed: measure
- replay: replay
- sessions: read_sessions
"""
