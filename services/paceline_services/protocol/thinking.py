"""The chat template's variables that turn thinking on or off."""

THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates have two names for the one switch
