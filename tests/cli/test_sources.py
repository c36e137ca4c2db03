import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_cli.client.sources import drafts_summary


@pytest.mark.parametrize(
    ("proposers", "sources", "summary"),
    [
        ([], ["grammar", "lookup", "prediction"], "none; add a model or a head with --draft"),
        ([], ["history", "lookup"], "history; add a model or a head with --draft"),
        ([], ["lookup", "mtp"], "mtp (head)"),
        ([{"drafts": ["a"]}], ["./lookup", "a", "lookup"], "a, ./lookup (head)"),
        ([{"drafts": ["a"], "translated_drafts": ["a"]}], ["a", "history"], "a (translated), history"),
    ],
)
def test_the_ready_message_names_the_sources_that_flags_added(proposers, sources, summary):
    status = pb.VerifierStatus(proposers=proposers, speculation={"available_sources": sources})
    assert drafts_summary(status) == summary
