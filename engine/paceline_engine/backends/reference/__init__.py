"""Plain torch, on any device."""
