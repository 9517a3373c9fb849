"""HTTP: wire formats, routes and metrics."""
