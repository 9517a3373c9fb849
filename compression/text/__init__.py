"""Readers for the kinds of text that tool calls and their results hold.

- lines: GUTTER, without_gutter
- shell: pipelines
- wrapper: unwrap
"""
