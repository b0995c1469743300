"""The engine: a scheduler that holds no tensors, and a runner that holds no policy."""
