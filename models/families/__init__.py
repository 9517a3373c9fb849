"""The supported families, and their configs.

- catalogue: FAMILIES, Family
- config: ModelConfig, LayerConfig
- parsing: read_config
"""
