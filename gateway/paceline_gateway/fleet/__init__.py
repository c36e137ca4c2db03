"""The verifiers behind the gateway, and routing among them."""
