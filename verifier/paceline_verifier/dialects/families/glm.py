"""GLM: <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>.

4.5 and 4.6 put a line break after each part, and 4.7 does not.
"""

from paceline_verifier.dialects.calls import NamedCall
from paceline_verifier.dialects.dialect import Dialect
from paceline_verifier.dialects.tagged import TaggedArguments


def _dialect(name: str, gap: str) -> Dialect:
    arguments = TaggedArguments(
        before_key="<arg_key>",
        after_key=f"</arg_key>{gap}<arg_value>",
        after_value="</arg_value>",
        between=gap,
        end="</tool_call>",
    )
    return Dialect(
        names=(name,),
        opener="<tool_call>",
        call=NamedCall(after_name=gap, arguments=arguments),
        separator=f"{gap}<tool_call>",
        special_tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    )


DIALECTS = [_dialect("glm45", "\n"), _dialect("glm47", "")]
