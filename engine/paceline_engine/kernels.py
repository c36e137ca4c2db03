"""The native kernels, where they were built and the processor can run them."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["native", "unavailable"]

unavailable: str | None = None  # why `native` cannot be used

if TYPE_CHECKING:
    from paceline_engine import _native as native
else:
    try:
        native = importlib.import_module("paceline_engine._native")
    except ModuleNotFoundError:
        native, unavailable = (
            None,
            "the kernels were not built: install a C compiler, then reinstall Paceline",
        )
    except ImportError as error:
        native, unavailable = None, str(error)
