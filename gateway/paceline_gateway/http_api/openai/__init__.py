"""OpenAI's completions and chat completions, translated to and from paceline.v1."""
