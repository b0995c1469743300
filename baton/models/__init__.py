"""Model families, one in each file, with their registry and the loader.

A family lists layers from `baton.layers` and calls no kernel. docs/adding-a-model.md adds one.
"""
