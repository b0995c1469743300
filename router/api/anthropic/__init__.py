"""Anthropic's Messages protocol, which Claude Code speaks."""
