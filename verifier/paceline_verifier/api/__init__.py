"""The gRPC service that gateways call."""
