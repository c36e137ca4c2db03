"""Running a service: gRPC, health, metrics and the drain."""
