"""The `paceline` command."""

import copy

import click

from paceline_cli.batch.command import run_batch
from paceline_cli.bench.command import bench
from paceline_cli.commands.chat import chat
from paceline_cli.commands.generate import generate
from paceline_cli.commands.services import check, gateway, proposer, verifier
from paceline_cli.commands.status import health, status
from paceline_cli.commands.up import up


@click.group(
    commands=[up, gateway, verifier, proposer, check, generate, chat, status, health, bench, run_batch],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)
@click.version_option(package_name="paceline")
def main() -> None:
    """A speculative-decoding LLM server. Start with `paceline up`.

    Every flag can also be a variable: --max-model-len is PACELINE_MAX_MODEL_LEN.
    """


for _name, _origin in (("serve", "vLLM"), ("run", "Aphrodite")):
    _alias = copy.copy(up)
    _alias.short_help = f"The same as `up`, under {_origin}'s name for it."
    main.add_command(_alias, _name)
