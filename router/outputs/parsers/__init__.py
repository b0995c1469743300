"""Splits a choice's text, as it comes, into reasoning, content and tool calls."""
