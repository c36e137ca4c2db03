"""One module for each tool dialect. Every module here defines DIALECT, and is found without being listed."""

from paceline_engine.discovery import modules_in
from paceline_verifier.outputs.tool_calls import Dialect

DIALECTS: list[Dialect] = [module.DIALECT for module in modules_in(__name__)]
