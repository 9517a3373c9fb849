"""What is remembered between turns, and the report that compares a turn with the one before.

- store: SessionStore
- records: Records
- history: previous_turn
- report: Report, report
"""
