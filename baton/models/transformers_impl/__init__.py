"""Runs a decoder that transformers implements, with Baton's attention and KV cache inside it.

This is the only package of a server that imports transformers. `model.py` puts the others together.
"""
