"""The engine: token ids go in, and token ids and text come out.

- engine: Engine
- request: Request, Sampling, Output, RequestError, EngineError
- settings: EngineSettings
- hosts: CoreThread, CoreProcess
- core: EngineCore
- loading: load
"""
