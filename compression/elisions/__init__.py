"""Elisions: content is dropped, and a marker says what is missing and how to ask for it.

- choice: Level, lines_to_keep
- marker: omit
"""
