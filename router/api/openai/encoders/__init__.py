"""Formats output as OpenAI's responses and chunks."""
