"""Reads images and videos, and cuts them into a vision encoder's tiles. It needs no torch."""
