"""Runs rank 0's steps, KV transfers and tasks on every rank of a node."""
