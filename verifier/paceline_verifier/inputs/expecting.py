"""What a request's answer may hold, from its options and from how its prompt ends."""

from paceline.v1 import generation_pb2 as pb
from paceline_verifier.dialects.dialect import AnswerFormat, Reasoning
from paceline_verifier.dialects.families.hermes import FALLBACK
from paceline_verifier.dialects.registry import REASONINGS
from paceline_verifier.inputs.chat.conversation import parameters_of, thinking_budget
from paceline_verifier.inputs.grammars.structure import callable_tools, constraining_field
from paceline_verifier.inputs.style import ModelStyle


def answer_format(message: pb.GenerateStreamRequest, prompt_end: str, style: ModelStyle) -> AnswerFormat:
    """`prompt_end` is the text of the prompt's last tokens, with the special ones."""
    if not message.HasField("chat"):
        return AnswerFormat()
    chat, constrained, prompt_end = message.chat, bool(constraining_field(message)), prompt_end.rstrip()
    known = [*filter(None, [style.reasoning]), *REASONINGS]
    if continues := chat.continue_final_message:
        opened = (each for each in known if _is_open(each, chat.messages[-1].content))
    else:
        opened = (each for each in known if prompt_end.endswith(each.opener.rstrip()))
    # A grammar leaves room for reasoning only where the model is known to reason.
    own = style.reasoning
    has_room = bool(own and not prompt_end.endswith(own.closer)) and thinking_budget(chat) != 0
    return AnswerFormat(
        dialect=style.dialect or FALLBACK,
        tools={tool.name: parameters_of(tool) for tool in callable_tools(chat)},
        may_reason=not continues and (has_room or not constrained),
        open_reasoning=next(opened, None),
        continues=continues,
        enforced=constrained,
        streams_calls=chat.stream_tool_calls,
    )


def _is_open(reasoning: Reasoning, text: str) -> bool:
    return text.rfind(reasoning.opener) > text.rfind(reasoning.closer)
