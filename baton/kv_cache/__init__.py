"""Turns token positions into KV blocks: the pool, the prefix cache and the tiers. No tensors."""
