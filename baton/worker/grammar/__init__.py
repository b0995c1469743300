"""Structured output with llguidance, each grammar in a sandboxed process of its own."""
