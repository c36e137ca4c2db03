"""Paceline: a speculative-decoding LLM server. The generated gRPC stubs are in `paceline.v1`."""
