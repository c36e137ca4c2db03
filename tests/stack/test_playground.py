"""The gateway's pages in headless Chromium."""

import asyncio
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import unavailable
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.services.eventually import eventually
from tests.stack.gate import slow_down
from tests.stack.harness import drafting

pytestmark = pytest.mark.slow

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1280,900"
)
MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>&amp;"


class Page:
    """The services run in the test's event loop, so whatever waits for them does so in a thread."""

    def __init__(self, driver):
        self.driver = driver

    async def open(self, url):
        self.driver.get_log("browser")
        await asyncio.to_thread(self.driver.get, url)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector):
        return self.all(selector)[0].get_property("textContent")

    async def until(self, selector):
        await asyncio.to_thread(WebDriverWait(self.driver, 60, 0.05).until, lambda _: self.all(selector))

    async def compare(self):
        self.all("#run")[0].click()
        await self.until("#run:enabled")

    def complaints(self):
        """Script errors, failed loads and what the content security policy blocked."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]


@pytest.fixture(scope="module")
def page():
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS.split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield Page(chrome)


async def test_a_comparison_shows_the_same_text_twice_with_the_drafts_coloured(page, tiny):
    draft = tiny(noise=0.01)
    async with drafting(tiny(), draft) as stack:
        slow_down(stack, 0.005)
        await page.open(stack.gateway.service.http_url)
        await page.compare()
    assert page.text("#sameness") == "Identical"
    assert page.text("#off .output") == page.text("#on .output") != ""
    assert not page.all("#off .drafted")
    assert {span.get_property("title") for span in page.all("#on .drafted")} == {draft}
    assert float(page.text("#speed-up")[:-1]) > 0
    assert page.complaints() == []


async def test_markup_from_a_model_stays_text_and_the_runs_share_only_their_options(page):
    choice = pb.Choice(
        reasoning=MARKUP, token_ids=[1], spans=[{"text": MARKUP, "source": s} for s in ("", MARKUP)]
    )
    fake = FakeVerifier(MARKUP, words=[choice], has_chat_template=True)
    async with gateway_over(fake) as stack:
        await page.open(stack.url)
        await page.compare()
    assert page.text("#on .output") == 3 * MARKUP
    assert page.text("#model") == page.text("#legend .drafted") == MARKUP
    assert page.all("main img, main b") == page.complaints() == []
    off, on = (each.request for each in fake.requests)
    assert (off.speculation.enabled, on.speculation.enabled) == (False, True)
    assert (off.chat, off.sampling) == (on.chat, on.sampling)
    assert off.cache_salt != on.cache_salt


async def test_a_difference_a_failure_and_a_stop_are_shown_as_such(page):
    fake = FakeVerifier()
    fake.pause_after = 2
    async with gateway_over(fake) as stack:
        await page.open(stack.url)
        page.all("#run")[0].click()
        await eventually(lambda: fake.open_calls == 1)
        page.all("#stop")[0].click()
        await eventually(lambda: fake.open_calls == 0)
        await page.until("#run:enabled")
        assert (len(fake.requests), page.all("#error:not([hidden])")) == (1, [])

        comparing = asyncio.create_task(page.compare())
        await eventually(lambda: fake.open_calls == 1)
        fake.words = ["one", pb.Choice(token_ids=[9]), " three"]
        fake.resume.set()
        await comparing
        assert page.text("#sameness") == "Differ at token 2"

        fake.error, fake.fail_after = unavailable(MARKUP), 1
        await page.compare()
        assert page.text("#error").endswith(
            f"(the last one tried said: {MARKUP}); `paceline status` says why"
        )


async def test_a_401_brings_up_the_key_field_and_the_key_is_sent(page):
    async with gateway_over(FakeVerifier(), api_keys=("secret",)) as stack:
        await page.open(stack.url)
        await page.until("#key-field:not([hidden])")
        page.all("#key")[0].send_keys("secret")
        await page.compare()
    assert page.text("#sameness") == "Identical"


async def test_the_reference_lists_the_fields_and_its_examples_work(page):
    async with gateway_over(FakeVerifier()) as stack:
        await page.open(f"{stack.url}/docs")
        await page.until("#ChatBody")
        assert "max_completion_tokens" in page.text("#ChatBody")
        for summary, button in zip(page.all("summary"), page.all("button"), strict=True):
            summary.click()
            button.click()
            await page.until("details[open] pre:not(:empty)")
            assert page.text("details[open] pre").startswith("200")
            summary.click()
    assert len(page.all("button")) == 5
    assert page.complaints() == []
