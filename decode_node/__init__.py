"""The decode role: reserve blocks, grant them to a prefill node, receive the KV, generate."""
