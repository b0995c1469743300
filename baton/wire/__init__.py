"""The contract between processes: protobuf stubs, conversion and authentication."""
