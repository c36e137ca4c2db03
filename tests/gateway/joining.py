"""A streamed answer as one message."""

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.generation import Joiner


def join_parts(parts):
    joiner = Joiner()
    for part in parts:
        joiner.add(part)
    whole = pb.GenerateResponse.FromString(joiner.head())
    whole.choices.extend(map(pb.Choice.FromString, joiner.pop_choices()))
    return whole
