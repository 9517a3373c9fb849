"""Elisions: content is dropped, and a marker says what is missing and how to ask for it."""
