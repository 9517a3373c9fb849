"""The server: command line, HTTP API, chat turns, engine and cache."""
