"""Splits a choice's text, as it arrives, into reasoning, content and tool calls."""
