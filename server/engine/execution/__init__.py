"""Running steps on the device. No other part of the engine touches tensors.

- runner: ModelRunner
- sampler: sample
"""
