"""Looking into prompts: what fills one, where two part, and recordings of them.

- breakdown: breakdown
- prompt_diff: PromptDiff
- comparison: in_turn
- recording: SessionRecorder
"""
