"""`make gpu-check`: correctness and speed on a card, with no network, weights or web framework.

- catalogue: all_steps, select
- step: Step, Check, Figure, Skipped
- supervisor: run_in_workers, run_here
- report: Report
- rig: Rig
"""
