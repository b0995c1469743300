"""A fork server's entry point."""

from baton.sandbox.child import serve_forks

serve_forks()
