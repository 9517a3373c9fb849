"""The server: its command line, HTTP API, chat turns, engine and cache.

- client: Remote
- sizes: parse_size, format_size
"""
