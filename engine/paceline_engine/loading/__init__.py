"""From a model's name to a runner."""
