"""A fork server's entry point."""

from baton.sandbox.fork_server import serve_forks

serve_forks()
