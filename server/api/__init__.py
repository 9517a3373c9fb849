"""HTTP: access, limits, wire formats, routes and metrics.

- app: create_app, run
- access: Access
- connections: HttpServer
"""
