"""The engine: scheduling, running the model and sampling."""
