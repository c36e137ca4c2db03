"""Shows a streamed answer: its text on stdout, and all else on stderr."""

import os
import sys
from collections.abc import Iterable
from typing import TextIO

import click

from paceline import Response, TextSpan
from paceline_cli.client.timing import Stopwatch, Timing, summarize
from paceline_services.telemetry.logs import printable

_PALETTE = ("green", "cyan", "magenta", "yellow", "blue", "red")


def _takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Display:
    """Use one for a whole conversation, so that each draft source keeps its colour."""

    def __init__(self, colour: bool | None) -> None:
        self.colours_tokens = _takes_colour(sys.stdout) if colour is None else colour
        self._styles_notes = _takes_colour(sys.stderr) if colour is None else colour
        self._colours: dict[str, str] = {}
        # Where the last line still lacks its newline: True for stderr, False for stdout, None for neither.
        self._open_line: bool | None = None
        # The text of the latest answer, even if it was interrupted.
        self.text = ""

    def show(self, parts: Iterable[Response]) -> Response:
        """Print the parts as they come, then the statistics. Returns the last part, which has the totals."""
        self.text = ""
        sources: dict[str, None] = {}
        watch = Stopwatch()
        try:
            for part in parts:
                watch.record(part)
                for choice in part.choices:
                    self.text += choice.text
                    self._write(choice.reasoning, aside=True)
                    for span in choice.spans or [TextSpan(text=choice.text, source="")]:
                        sources[span.source] = None
                        self._write(span.text, colour=self._colour(span.source))
        finally:
            self._end_line()
        self.note(_statistics(watch.timing()))
        if self.colours_tokens and (drafts := [source for source in sources if source]):
            names = (click.style(printable(source), fg=self._colour(source)) for source in drafts)
            click.echo(f"[tokens from: the target, {', '.join(names)}]", err=True, color=self._styles_notes)
        return part

    def note(self, text: str) -> None:
        self._write(f"[{text}]\n", aside=True)

    def _colour(self, source: str) -> str | None:
        if not source:
            return None
        return self._colours.setdefault(source, _PALETTE[len(self._colours) % len(_PALETTE)])

    def _write(self, text: str, *, aside: bool = False, colour: str | None = None) -> None:
        if not text:
            return
        if self._open_line != aside:
            self._end_line()
        self._open_line = None if text.endswith("\n") else aside
        shown = printable(text)
        if aside and self._styles_notes:
            shown = click.style(shown, dim=True)
        elif colour and self.colours_tokens:
            shown = click.style(shown, fg=colour)
        click.echo(shown, nl=False, err=aside, color=True)

    def _end_line(self) -> None:
        if self._open_line is not None:
            click.echo(err=self._open_line)
            self._open_line = None


def _statistics(timing: Timing) -> str:
    summary = summarize([timing])
    count = "1 token" if summary.completion_tokens == 1 else f"{summary.completion_tokens} tokens"
    parts = [count, f"first after {timing.first_token_seconds:.2f} s"]
    if summary.decode_tokens_per_second:
        parts.append(f"then {summary.decode_tokens_per_second:.1f} tokens/s")
    if summary.acceptance_rate is None or summary.tokens_per_round is None:
        parts.append("no drafts")
    else:
        parts.append(f"{summary.acceptance_rate:.0%} of drafts accepted")
        parts.append(f"{summary.tokens_per_round:.2f} tokens a round")
    if timing.reached_limit:
        parts.append("cut at the length limit")
    return ", ".join(parts)
