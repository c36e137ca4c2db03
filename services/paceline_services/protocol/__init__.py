"""The rules on messages that several services share."""
