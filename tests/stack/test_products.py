"""Options that multiply, with a model."""

from contextlib import ExitStack
from unittest.mock import Mock

import grpc

from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_engine.drafting.calibration import Calibration
from paceline_engine.drafting.ngram import NgramIndex
from paceline_services.network.transport import open_channel
from paceline_services.protocol import limits
from paceline_verifier.inputs import admission
from paceline_verifier.inputs.prompter import Prompter
from paceline_verifier.speculation.remote.opening import Opening
from tests.gateway.grpc_client import read_all
from tests.stack.harness import drafting, failure, request, serve


async def test_a_verifier_refuses_a_product_that_its_gateway_let_through(tiny, monkeypatch):
    monkeypatch.setattr(limits, "_MAX_ECHOES_BYTES", 10_000)
    async with (
        serve(tiny(max_position_embeddings=8192)) as stack,
        open_channel(stack.verifier.address) as channel,
    ):
        stub = verifier_pb2_grpc.VerifierServiceStub(channel)
        for field, options in (("prompt_logprobs", {"prompt_logprobs": 20}), ("echo", {"echo": True})):
            asked = request([65] * 4000, pb.GenerateStreamRequest, n=128, **options)
            refusal = await failure(read_all(stub.Generate(verifier_pb2.GenerateRequest(request=asked))))
            assert refusal.code() is grpc.StatusCode.INVALID_ARGUMENT
            assert refusal.details().startswith(f"sampling.{field} ")


async def test_a_huge_prediction_is_tokenized_in_part_and_indexed_once_for_all_choices(tiny, monkeypatch):
    monkeypatch.setattr(admission, "_PREDICTION_PIECE", 100)
    prediction, encode, read = " one 2" * 98_000, Prompter.encode, []

    def counting(self, text, **options):
        read.append(text)
        return encode(self, text, **options)

    async with drafting(tiny(), tiny(), prompt_lookup=True) as stack:
        loaded = stack.verifier.service.api.loaded
        expected = tuple(loaded.prompter.encode(prediction[:10_000])[:1024])
        asked = request([1, 2, 3], pb.GenerateStreamRequest, n=128, prediction=prediction)
        monkeypatch.setattr(Prompter, "encode", counting)
        built = {kind: Mock(wraps=kind.__init__) for kind in (NgramIndex, Opening)}
        for kind, init in built.items():
            monkeypatch.setattr(kind, "__init__", lambda *arguments, init=init: init(*arguments))
        with ExitStack() as cleanup:
            sequences, factories = await loaded.admit(verifier_pb2.GenerateRequest(request=asked), cleanup)
        for factory in factories.values():
            for sequence in sequences:
                factory("source", sequence, Calibration())
    assert sequences[0].request.prediction == expected
    assert max(map(len, read)) <= 100
    assert [call.args[1] for call in built[NgramIndex].call_args_list] == [(1, 2, 3), expected]
    assert built[Opening].call_count == 1
