"""Chooses the nodes for a request."""
