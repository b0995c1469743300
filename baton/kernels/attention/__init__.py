"""Attention over the paged KV cache: the `AttentionBackend` interface, and its back ends."""
