"""The `hotzone` command.

- main: app
"""
