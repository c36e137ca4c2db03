"""A streamed answer as one message, by protobuf's own merging."""

from collections import defaultdict

from paceline.v1 import generation_pb2 as pb


def join_parts(parts):
    whole, choices = pb.GenerateResponse(), defaultdict(pb.Choice)
    for part in parts:
        whole.MergeFromString(part.SerializeToString())
        for delta in part.choices:
            choice = choices[delta.index]
            text, reasoning = choice.text + delta.text, choice.reasoning + delta.reasoning
            choice.MergeFrom(delta)
            choice.text, choice.reasoning = text, reasoning
    whole.ClearField("choices")
    whole.choices.extend(choices[index] for index in sorted(choices))
    return whole
