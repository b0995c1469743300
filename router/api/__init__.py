"""The HTTP routes.

Each client protocol is a folder that exports an `ApiProtocol`, such as `openai/`. The operators'
routes are in `operator/`. The modules at this level are shared by all of them.
"""
