"""How a command ends on an expected failure: with its message, status 1 and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from paceline_engine.errors import ModelError
from paceline_services.errors import SetupError
from paceline_services.telemetry.logs import printable


class Failure(click.ClickException):
    """Its message may quote a file, a model or a server, so it is made safe for a terminal."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@contextmanager
def startup_errors() -> Iterator[None]:
    try:
        yield
    except (SetupError, ModelError) as error:
        raise Failure(str(error)) from error
