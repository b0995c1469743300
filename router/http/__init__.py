"""The HTTP server under the API: its limits on connections, and its deadlines for clients."""
