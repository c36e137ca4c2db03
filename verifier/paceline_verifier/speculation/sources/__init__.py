"""Draft sources that run inside the verifier. Each module has `provider(settings) -> Provider | None`."""

import importlib
import pkgutil

from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.source import Provider


def local_providers(settings: VerifierSettings) -> list[Provider]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [provider for module in modules if (provider := module.provider(settings))]
