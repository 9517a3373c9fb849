"""`make gpu-check`: correctness and speed on a card, with no network, weights or web framework.

- rig: Rig
"""
