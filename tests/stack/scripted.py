"""A proposer whose replies a test chooses. It speaks draft.proto, and agrees with any target."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc

from paceline.internal.v1 import draft_pb2 as pb
from paceline.internal.v1 import draft_pb2_grpc
from paceline_services.network.transport import SERVER_OPTIONS
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH, PROTOCOL_VERSION, extend_hash


@dataclass(frozen=True)
class Asked:
    request: pb.TreeRequest
    options: pb.SessionOptions
    context: list  # every token of the session so far

    @property
    def is_probe(self):
        """The verifier's test of a proposer that it has set aside."""
        return self.context == [0]

    def reply(self, tokens=(), parents=None, probabilities=None, **fields):
        """A sure chain under the context, unless the arguments say otherwise."""
        tree = pb.DraftTree(
            tokens=tokens,
            parents=range(-1, len(tokens) - 1) if parents is None else parents,
            probabilities=[0.99] * len(tokens) if probabilities is None else probabilities,
        )
        usual = {
            "session": self.request.session,
            "outcome": pb.TREE_OUTCOME_OK,
            "prefix_length": len(self.context),
            "prefix_hash": extend_hash(EMPTY_PREFIX_HASH, self.context),
            "ahead": self.request.HasField("ahead"),
        }
        return pb.TreeReply(tree=tree, **(usual | fields))

    def continuation(self, *texts):
        """What follows the context in the text that starts with it, as deep as was asked."""
        known = len(self.context)
        rest = next((text[known:] for text in texts if text[:known] == self.context), [])
        return list(rest[: self.request.limits.max_depth])


def knowing(*texts):
    """A script that is always right about these texts, each a prompt and its answer."""
    return lambda asked: asked.reply(asked.continuation(*texts))


def when_awaited(script):
    """Ignores requests to work ahead, which a verifier sends during a long prefill whatever its settings."""
    return lambda asked: None if asked.request.HasField("ahead") else script(asked)


class ScriptedProposer:
    """`script(asked)` returns a reply, a list of replies or None, and may be replaced at any time.

    An async script may take as long as it likes, and delays no other reply. One that raises ends the stream
    with an error, as a crash would.
    """

    def __init__(self, script, name, step_seconds):
        self.script = script
        self.name = name
        self.address = None
        self.asked = []
        self.sessions = {}  # the open ones, by stream and number
        self.streams = 0  # handshakes so far
        self.foreign_sessions = 0  # added to the load that it reports
        self.step_seconds = step_seconds

    async def Draft(self, requests, call):
        hello = (await call.read()).hello
        draft = pb.DraftModel(
            name=self.name, context_length=1 << 20, vocabulary_digest=hello.vocabulary_digest
        )
        offer = pb.Offer(protocol_version=PROTOCOL_VERSION, drafts=[draft], placement={"host": "elsewhere"})
        await call.write(pb.DraftResponse(offer=offer))
        await call.write(pb.DraftResponse(agreement=pb.Agreement(drafts=[self.name], load=self._load())))
        self.streams += 1
        stream, writing = self.streams, asyncio.Lock()
        try:
            async with asyncio.TaskGroup() as answers:
                while isinstance(message := await call.read(), pb.DraftRequest):
                    for request in message.work.requests:
                        answers.create_task(self._answer(self._note(stream, request), call, writing))
                    for number in message.work.closed_sessions:
                        self.sessions.pop((stream, number), None)
        except ExceptionGroup as errors:
            await call.abort(grpc.StatusCode.INTERNAL, repr(errors.exceptions[0]))
        finally:
            self.sessions = {key: asked for key, asked in self.sessions.items() if key[0] != stream}

    def _note(self, stream, request):
        key = stream, request.session
        before = Asked(request, request.open, []) if request.HasField("open") else self.sessions[key]
        assert request.known_length == len(before.context)
        self.sessions[key] = asked = Asked(request, before.options, [*before.context, *request.tokens])
        self.asked.append(asked)
        return asked

    async def _answer(self, asked, call, writing):
        replies = self.script(asked)
        if asyncio.iscoroutine(replies):
            replies = await replies
        for reply in [replies] if isinstance(replies, pb.TreeReply) else replies or []:
            async with writing:
                await call.write(pb.DraftResponse(results=pb.Results(replies=[reply], load=self._load())))

    def _load(self):
        cost = pb.StepCost(floor_seconds=self.step_seconds, row_seconds=self.step_seconds / 8)
        return pb.Load(sessions=len(self.sessions) + self.foreign_sessions, costs={self.name: cost})


@asynccontextmanager
async def scripted(script=Asked.reply, *, name="scripted", port=0, step_seconds=1e-5):
    """By default it answers at once, with an empty tree. `step_seconds` is the cost that it claims."""
    proposer = ScriptedProposer(script, name, step_seconds)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    draft_pb2_grpc.add_ProposerServiceServicer_to_server(proposer, server)
    proposer.address = f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
    await server.start()
    try:
        yield proposer
    finally:
        await server.stop(None)
