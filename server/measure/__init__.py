"""Measurements that users run: speed, and the checks for a GPU."""
