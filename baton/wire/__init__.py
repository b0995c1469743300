"""Communication between processes: protobuf encoding, gRPC streams, and authentication."""
