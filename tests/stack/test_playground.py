"""The gateway's pages in headless Chromium."""

import asyncio
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import unavailable
from tests.gateway.fake_verifier import FakeVerifier, gateway_over, paused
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

    def set(self, selector, value):
        self.driver.execute_script("arguments[0].value = arguments[1]", self.all(selector)[0], value)

    def box(self, selector):
        return self.driver.execute_script(
            "return arguments[0].getBoundingClientRect()", self.all(selector)[0]
        )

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
    assert len(page.all("button")) == 9
    assert page.complaints() == []


async def test_a_server_that_is_gone_an_empty_prompt_and_an_odd_key_each_get_a_plain_message(page):
    async with gateway_over(FakeVerifier(), api_keys=("secret",)) as stack:
        await page.open(stack.url)
        await page.until("#key-field:not([hidden])")
        page.set("#key", "sec\N{ZERO WIDTH SPACE}ret")
        await page.compare()
        assert page.text("#error").startswith("The API key is not valid")
        page.set("#key", "secret")
        page.set("#prompt", " ")
        await page.compare()
        assert page.text("#error") == "Write a prompt first."
    page.set("#prompt", "one")
    await page.compare()
    assert page.text("#error").startswith("The server cannot be reached")


async def test_a_server_that_dies_in_mid_answer_cannot_be_reached(page):
    fake = paused()
    async with gateway_over(fake) as stack:
        writers = []

        async def relay(reader, writer):
            inner = await asyncio.open_connection("127.0.0.1", stack.gateway.service.http_port)
            writers.extend([writer, inner[1]])
            await asyncio.gather(pump(reader, inner[1]), pump(inner[0], writer), return_exceptions=True)

        async def pump(reader, writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        await page.open(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        page.all("#run")[0].click()
        await page.until("#off .facts:not(:empty)")
        server.close()
        for writer in writers:
            writer.transport.abort()
        await page.until("#run:enabled")
    assert page.text("#error").startswith("The server cannot be reached")


async def test_a_double_click_is_one_run_and_the_legend_has_only_this_runs_sources(page):
    def drafted_by(source):
        return [pb.Choice(token_ids=[1], spans=[{"text": "x", "source": source}])] * 2

    fake = paused()
    fake.words = drafted_by("prediction")
    async with gateway_over(fake) as stack:
        await page.open(stack.url)
        ActionChains(page.driver).double_click(page.all("#run")[0]).perform()
        await eventually(lambda: fake.open_calls == 1)
        fake.resume.set()
        await page.until("#sameness.good")
        assert (len(fake.requests), page.text("#legend")) == (2, "Drafted by prediction")
        fake.words = drafted_by("lookup")
        await page.compare()
    assert page.text("#legend") == "Drafted by lookup"


async def test_try_it_is_busy_then_streams_and_shows_only_the_latest_answer(page):
    fake = paused()
    async with gateway_over(fake) as stack:
        await page.open(f"{stack.url}/docs")
        await page.until("#ChatBody")
        page.all("summary")[0].click()
        page.all("button")[0].click()
        await eventually(lambda: fake.open_calls == 1)
        assert (page.text("details[open] pre"), len(page.all("pre[aria-busy=true]"))) == ("", 1)
        page.set("textarea", '{"messages": [{"role": "user", "content": "x"}], "stream": true}')
        page.all("button")[0].click()
        await eventually(lambda: (len(fake.requests), fake.open_calls) == (2, 1))
        await eventually(lambda: '"one"' in page.text("details[open] pre"))
        fake.resume.set()
        await page.until("pre[aria-busy=false]")
    assert page.text("details[open] pre").endswith("data: [DONE]\n\n")


async def test_on_a_phone_answers_stream_in_sight_and_a_link_leads_to_a_readable_schema(page):
    phone = {"width": 375, "height": 667, "deviceScaleFactor": 1, "mobile": True}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        async with gateway_over(paused()) as stack:
            await page.open(stack.url)
            page.all("#run")[0].click()
            await page.until("#off .facts:not(:empty)")
            assert 0 <= page.box("#off .output")["top"] < page.box("#off .output")["bottom"] <= 667
            await page.open(f"{stack.url}/docs#ChatBody")
            await page.until("#ChatBody")
        assert abs(page.box("#ChatBody")["top"]) < 2
        assert page.text("#ChatBody td") == "messages"
        assert len({round(each.rect["height"]) for each in page.all("#ChatBody td:first-child")}) == 1
    finally:
        page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
