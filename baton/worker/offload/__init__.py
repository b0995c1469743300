"""The memory behind the KV tiers, and the copies to and from it."""
