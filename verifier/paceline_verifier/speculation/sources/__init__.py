"""Draft sources that run inside the verifier. Each module has `provider(settings) -> Provider | None`."""

from paceline_engine.discovery import modules_in
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.source import Provider


def local_providers(settings: VerifierSettings) -> list[Provider]:
    return [provider for module in modules_in(__name__) if (provider := module.provider(settings))]
