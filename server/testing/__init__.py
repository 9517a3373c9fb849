"""What the tests and `make gpu-check` share.

- tiny_models: TINY_MODELS, save_random_model
- oracle: Oracle
- driver: generate_together
"""
