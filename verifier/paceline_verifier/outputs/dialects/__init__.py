"""One module for each tool dialect. Every module here defines DIALECT, and is found without being listed."""

from importlib import import_module
from pkgutil import iter_modules

from paceline_verifier.outputs.tool_calls import Dialect

DIALECTS: list[Dialect] = [
    import_module(f"{__name__}.{each.name}").DIALECT for each in iter_modules(__path__)
]
