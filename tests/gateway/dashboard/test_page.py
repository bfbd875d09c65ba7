"""The page in real Chromium."""

import asyncio
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from coda.settings import Routing
from tests.gateway.dashboard.fleet import (
    ADMIN,
    ANN,
    HOSTILE,
    MALLORY,
    MARKUP,
    coda_worker,
    keyed,
    play,
)
from tests.gateway.mocks import MockWorker, rig_of, until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt install chromium")
expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    """A script's error, a breach of the content security policy or a call elsewhere fails."""
    async with async_playwright() as playwright:
        # Whatever the browser itself might try to reach, only the gateway's address resolves.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=[offline])
        page, faults, urls = await browser.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        await browser.close()
    assert [f for f in faults if not str(f).startswith("Failed to load resource")] == []
    assert all(url.startswith("http://127.0.0.1:") and "-key" not in url for url in urls)


async def sign_in(page, key):
    await page.get_by_role("textbox", name="Key").fill(key)
    await page.keyboard.press("Enter")


async def test_operator_signs_in_finds_why_a_request_waited_and_drains_a_worker(page, tmp_path):
    workers = [coda_worker(["bash"]), MockWorker()]
    async with keyed(workers, tmp_path, routing=Routing.ROUND_ROBIN) as rig:
        await play(rig, ANN, request_id="slow-one")
        await play(rig, MALLORY)
        await page.goto(rig.url + "/dashboard/")
        await sign_in(page, "wrong")
        await expect(page.get_by_text("That key is not accepted.")).to_be_visible()
        await sign_in(page, ANN)
        await page.get_by_label("Time span of the timeline").select_option("900")
        await expect(page.get_by_text("1 active, yours only")).to_be_visible()
        await expect(page.get_by_role("button", name="Drain")).to_have_count(0)
        await page.get_by_role("button", name="Sign out").click()
        await sign_in(page, ADMIN)
        await page.get_by_label("Time span of the timeline").select_option("900")
        await expect(page.locator(".row")).to_have_count(2)
        await expect(page.locator("#policies h3")).to_have_text(
            ["coda 1 worker", "stock vLLM 1 worker"]
        )
        await expect(page.locator("tbody tr").first).to_contain_text("75% of 32 GiB")

        dialog = page.get_by_role("dialog")
        await page.get_by_label("Time span of the timeline").focus()
        for key in ("Tab", "ArrowDown", "Enter"):
            await page.keyboard.press(key)
        await expect(dialog.locator(".longest")).to_contain_text("No room in KV memory4.2 s")
        await expect(dialog).to_contain_text("reused 15,000 from GPU, 30,000 from DRAM")
        for key in ("Escape", "ArrowUp", "Enter"):
            await page.keyboard.press(key)
        await expect(dialog).to_contain_text("Stock vLLM gives none.")
        await page.keyboard.press("Escape")
        await page.get_by_role("searchbox").fill("slow-one")
        await expect(dialog).to_contain_text("slow-one")
        await dialog.get_by_role("button", name="Close").click()

        page.once("dialog", lambda question: question.accept())
        await page.get_by_role("button", name="Drain").first.click()
        await expect(page.get_by_text("Drained")).to_be_visible()
        assert rig.available == [False, True]
        await page.get_by_role("button", name="Put back").click()
        await until(lambda: all(rig.available))


async def test_hostile_names_stay_text_and_fit_a_narrow_screen(page, tmp_path):
    worker = coda_worker([HOSTILE, "W" * 128], preset=HOSTILE, mode=MARKUP)
    async with keyed([worker, MockWorker()], tmp_path, routing=Routing.ROUND_ROBIN) as rig:
        await page.set_viewport_size({"width": 360, "height": 740})
        headers = (await page.goto(rig.url + "/dashboard")).headers
        assert "require-trusted-types-for" in headers["content-security-policy"]
        await sign_in(page, MALLORY)
        await play(rig, MALLORY, session=MARKUP)
        await page.locator(".round").click()
        await expect(page.locator(".facts")).to_contain_text(MARKUP)
        assert HOSTILE in await page.locator(".facts").text_content()
        assert HOSTILE in await page.locator(".tool-call").get_attribute("title")
        assert HOSTILE in await page.locator("tbody").text_content()
        for name in ("#user", ".label bdi"):
            await expect(page.locator(name)).to_have_text(MARKUP)
        assert await page.locator("img, script").count() == 2  # The logo, and app.js.
        for box in ("html", "#workers", "dialog"):
            assert await page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth")


async def test_page_shows_loading_empty_and_error_states_and_recovers(page):
    answer = asyncio.Event()

    async def held(route):
        await answer.wait()
        await route.continue_()

    await page.route("**/state?*", held)
    async with rig_of(0) as rig:
        await page.goto(rig.url + "/dashboard")
        await expect(page.get_by_text("Loading…")).to_be_visible()
        answer.set()
        await expect(page.get_by_text("No workers yet.")).to_be_visible()
        await expect(page.get_by_text("No requests in the last 60 s.")).to_be_visible()
        await page.route("**/state?*", lambda route: route.fulfill(status=502, body="<h1>Proxy"))
        await expect(page.get_by_role("alert")).to_contain_text("(HTTP 502). These figures are")
        await page.unroute("**/state?*")
        await expect(page.get_by_text("Live", exact=True)).to_be_visible()
        await page.route("**/state?*", lambda route: route.abort())
        await expect(page.get_by_role("alert")).to_contain_text("The gateway does not answer.")
