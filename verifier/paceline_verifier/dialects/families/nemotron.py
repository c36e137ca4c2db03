"""Nemotron Nano 2: <TOOLCALL>[{...}, ...]</TOOLCALL>. Nemotron 3 writes as Qwen3-Coder does."""

from paceline_verifier.dialects.dialect import Dialect

DIALECTS = [
    Dialect(
        names=("nemotron_json",),
        opener="<TOOLCALL>",
        before_calls="[",
        separator=", ",
        after_calls="]",
        closer="</TOOLCALL>",
    )
]
