"""A cache manager for each kind of layer.

- base: CacheManager
- attention: AttentionManager
- recurrent: RecurrentManager
"""
