"""`hotzone eval`: whether a model answers and acts as well on compressed tool output as on the original.

- scenes: scenes
- trial: Trial
- summary: Summary
"""
