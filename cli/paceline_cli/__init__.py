"""The `paceline` command. Its Python names are internal to Paceline."""

import os

# gRPC's core would log each failed TLS handshake, so any client could fill the log. It reads this on import.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
