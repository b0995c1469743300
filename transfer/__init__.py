"""The cache messager and its transports."""
