"""Model configs, weights and the decoder."""
