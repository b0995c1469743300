"""Decodes images and videos, and preprocesses them for a vision encoder, without torch."""
