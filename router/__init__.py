"""The HTTP API: text in and out, the queue, and placement."""
