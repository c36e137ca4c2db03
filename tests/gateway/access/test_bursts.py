"""Bursts of calls, which queue in the gateway until a verifier acknowledges them."""

import asyncio

from tests.gateway.fake_verifier import FakeVerifier, paused
from tests.gateway.http_client import COMPLETIONS, http_over
from tests.services.eventually import eventually


async def test_one_teams_burst_does_not_stand_before_anothers_request(tmp_path):
    (keys := tmp_path / "keys").write_text("first-key team=a\nsecond-key team=b\n")
    fake = FakeVerifier()
    fake.pause_after = 0
    async with http_over(fake, api_key_file=keys) as stack:

        def post(key, prompt):
            headers = {"authorization": f"Bearer {key}"}
            return asyncio.create_task(stack.http.post(COMPLETIONS, json={"prompt": prompt}, headers=headers))

        burst = post("first-key", ["a"] * 64)
        await eventually(lambda: fake.open_calls == 8)
        other = post("second-key", "b")
        await eventually(lambda: fake.open_calls == 9)
        assert [each.tenant for each in fake.requests] == ["a"] * 8 + ["b"]
        fake.resume.set()
        assert [each.status_code for each in await asyncio.gather(burst, other)] == [200, 200]


async def test_a_tenants_lists_share_a_bound_on_running_prompts_and_each_has_one(monkeypatch):
    monkeypatch.setattr("paceline_gateway.http_api.openai.answers._EXTRA_PROMPTS", 5)
    fake = paused()
    async with http_over(fake) as stack:
        for _ in range(2):  # the second round shows that the first released its slots
            fake.resume.clear()
            fake.requests.clear()
            lists = asyncio.gather(
                *(stack.http.post(COMPLETIONS, json={"prompt": ["a"] * 20}) for _ in range(3))
            )
            await eventually(lambda: fake.open_calls >= 3 + 5)
            await stack.http.get("/health")
            assert len(fake.requests) == 3 + 5
            fake.resume.set()
            assert [len(each.json()["choices"]) for each in await lists] == [20] * 3
