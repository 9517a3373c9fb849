"""Context compression for agents."""
