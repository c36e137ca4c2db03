"""From committed tokens to text, reasoning and tool calls."""
