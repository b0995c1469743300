"""The router's gRPC connections: to nodes, and to other routers."""
