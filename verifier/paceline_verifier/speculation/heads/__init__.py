"""The verifier's draft head, as a draft source."""
