"""From a model's name to its tensors.

- hub: locate
- weights: Checkpoint, RandomWeights
- quantization: Scheme
- builder: Builder
"""
