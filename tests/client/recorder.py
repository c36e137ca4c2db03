"""A fake gateway, which records requests and returns a preset answer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from paceline.v1 import generation_pb2 as pb
from paceline.v1 import generation_pb2_grpc


class Recorder(generation_pb2_grpc.GenerationServiceServicer):
    def __init__(self, *choices):
        self.choices = choices or [pb.Choice(text="hello", token_ids=[1])]
        self.requests = []
        self.metadata = {}

    def _record(self, request, context):
        self.requests.append(request)
        self.metadata = dict(context.invocation_metadata())

    def Generate(self, request, context):
        self._record(request, context)
        return pb.GenerateResponse(choices=self.choices)

    def GenerateStream(self, request, context):
        self._record(request, context)
        for choice in self.choices:
            yield pb.GenerateStreamResponse(choices=[choice])

    def ListModels(self, request, context):
        self.metadata = dict(context.invocation_metadata())
        return pb.ListModelsResponse(models=[pb.Model(id="tiny", max_model_len=128, has_chat_template=True)])


@contextmanager
def recording(*choices, credentials=None):
    """Yields a Recorder that has an `address`."""
    recorder = Recorder(*choices)
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads)
        generation_pb2_grpc.add_GenerationServiceServicer_to_server(recorder, server)
        local = "127.0.0.1:0"
        port = server.add_secure_port(local, credentials) if credentials else server.add_insecure_port(local)
        recorder.address = f"127.0.0.1:{port}"
        server.start()
        try:
            yield recorder
        finally:
            server.stop(None).wait()
