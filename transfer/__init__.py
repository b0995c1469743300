"""Moves KV blocks between the pools of two nodes: the cache messager and its transports."""
