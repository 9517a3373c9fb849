"""The routes that generate nothing.

- utility: router
- dashboard: router
"""
