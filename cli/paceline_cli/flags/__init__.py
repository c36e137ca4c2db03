"""The flags that commands share, and how they are parsed."""
