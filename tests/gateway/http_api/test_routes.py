"""The routes that generate nothing, and what all routes have in common."""

from tests.gateway.fake_verifier import FakeVerifier
from tests.gateway.http_client import CHAT, body_for, error_of, http_over


async def test_the_request_id_is_the_callers_or_a_new_one():
    fake = FakeVerifier()
    async with http_over(fake) as stack:
        given, made, refused = [
            await stack.http.post(CHAT, json=body_for(CHAT), headers={"x-request-id": name})
            for name in ("abc", "", b"\xff")
        ]
    assert (given.headers["x-request-id"], given.json()["id"]) == ("abc", "chatcmpl-abc")
    assert [each.request_id for each in fake.requests] == ["abc", made.headers["x-request-id"]]
    assert error_of(refused, 400)["param"] == "x-request-id"


async def test_health_and_models_follow_the_verifiers():
    fake = FakeVerifier("org/tiny", ready=False)
    async with http_over(fake) as stack:
        for path in ("/health", "/v1/models/org/tiny"):
            error_of(await stack.http.get(path), 503)
        assert (await stack.http.get("/v1/models")).json() == {"object": "list", "data": []}
        fake.status.ready = True
        await stack.gateway.wait_ready()
        assert (await stack.http.get("/health")).status_code == 200
        (model,) = (await stack.http.get("/v1/models")).json()["data"]
        assert (await stack.http.get("/v1/models/org/tiny")).json() == model
        assert (await stack.http.post("/tokenize", json={"prompt": "ab"})).json()["tokens"] == [97, 98]
    assert (model["id"], model["max_model_len"]) == ("org/tiny", 128)


async def test_an_unknown_route_or_method_has_openais_error():
    async with http_over(FakeVerifier()) as stack:
        for path in ("/v1/embeddings", "/v1/models/other", "/static/%2e%2e/routes.py", "/static/%00"):
            error_of(await stack.http.get(path), 404)
        wrong = await stack.http.get(CHAT)
    assert CHAT in error_of(wrong, 405)["message"]
    assert wrong.headers["allow"] == "POST"
