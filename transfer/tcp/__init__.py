"""The `tcp` transport, which works everywhere."""
