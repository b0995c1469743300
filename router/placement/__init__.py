"""Picks the nodes for a request."""
