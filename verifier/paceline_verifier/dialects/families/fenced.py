"""A JSON call in a Markdown block, which Qwen2.5-Coder writes although its template asks for Hermes' tags."""

from paceline_verifier.dialects.dialect import Dialect

DIALECTS = [
    Dialect(
        opener="```json", before_calls="\n", separator="\n", after_calls="\n", closer="```", only_first=True
    )
]
