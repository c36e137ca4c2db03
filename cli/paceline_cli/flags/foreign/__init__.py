"""The flags of other servers, and what becomes of each here."""
