"""The page in real Chromium."""

import asyncio
import re
import shutil
from datetime import datetime, timedelta

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from coda import wire
from coda.gateway.config import Limits
from coda.gateway.history import entry, record
from coda.gateway.workers import events
from coda.settings import Routing, Slo
from tests.gateway.answers import CHAT, DONE, chat_chunk
from tests.gateway.history.rig import (
    ADMIN,
    ANN,
    HOSTILE,
    MALLORY,
    MARKUP,
    coda_worker,
    drain,
    in_file,
    keyed,
    play,
    report,
)
from tests.gateway.mocks import (
    MockWorker,
    conversation,
    gateway_before,
    rig_of,
    running,
    stay_queued,
    until,
)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt install chromium"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=15_000)
LENIENT = Slo(ttft_s=60, tbt_ms=60_000)
STREAM = conversation(CHAT, stream=True)
QUICK_REFRESH = "{ const f = setTimeout; setTimeout = (g, ms) => f(g, Math.min(ms, 250)) }"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        # Whatever the browser itself might try to reach, only the gateway's address resolves.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=[offline])
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """A script's error, a breach of the content security policy or a call elsewhere fails."""
    page, faults, urls = await browser.new_page(), [], []
    await page.add_init_script(QUICK_REFRESH)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    await page.close()
    assert [f for f in faults if not str(f).startswith("Failed to load resource")] == []
    assert all(url.startswith("http://127.0.0.1:") and "-key" not in url for url in urls)


async def sign_in(page, key):
    await page.get_by_role("textbox", name="Key").fill(key)
    await page.keyboard.press("Enter")


async def open_as_admin(page, rig):
    await page.goto(rig.url + "/dashboard")
    await page.get_by_role("button", name="Enter a key").click()
    await sign_in(page, ADMIN)


async def refreshed(page):
    for _ in range(2):
        async with page.expect_response("**/state?*"):
            pass


async def look_up(page, text):
    await page.get_by_role("searchbox").fill(text)
    await page.keyboard.press("Enter")
    return page.get_by_role("dialog")


async def test_each_key_shows_what_it_may_and_the_workers_can_be_sorted(page, tmp_path):
    drafts = {"drafts": wire.Drafts("suffix", 4, 100, 50), "tokens_per_step": 2.3}
    workers = [coda_worker(["bash"], **drafts), MockWorker()]
    async with keyed(workers, tmp_path, routing=Routing.ROUND_ROBIN, slo=LENIENT) as rig:
        await play(rig, ANN)
        await play(rig, MALLORY)
        await page.goto(rig.url + "/dashboard/")
        await sign_in(page, "wrong")
        await expect(page.get_by_text("That key is not accepted.")).to_be_visible()
        await sign_in(page, ANN)
        await expect(page.get_by_text("1 active, yours only")).to_be_visible()
        await expect(page.get_by_role("button", name="Drain")).to_have_count(0)
        await page.get_by_role("button", name="Sign out").click()
        await sign_in(page, ADMIN)
        await expect(page.locator(".row")).to_have_count(2)
        await expect(page.locator("#health")).to_contain_text("The service is well.")
        await expect(page.locator("#attainment p")).to_have_text("100% of 2 requests, target 90%")
        await expect(page.locator("#hits strong")).to_have_text("90%")
        await expect(page.locator("#tasks p")).to_contain_text("mean of 1 task")
        policies = page.locator("#policies td:first-child")
        await expect(policies).to_have_text(["coda1 worker", "stock vLLM1 worker"])
        rows = page.locator("#workers tbody tr")
        await expect(rows.first).to_contain_text("2.3 tokens a step33 waiting75% of 32 GiB")
        for first in ("stock vLLM", "coda"):
            await page.get_by_role("button", name="Load").click()
            await expect(rows.first).to_contain_text(first)


async def test_wrong_key_is_refused_where_only_the_administrator_has_one(page):
    async with rig_of(1, admin_key=ADMIN) as rig:
        await page.goto(rig.url + "/dashboard")
        await page.get_by_role("button", name="Enter a key").click()
        await sign_in(page, "wrong")
        await expect(page.get_by_text("That key is not accepted.")).to_be_visible()
        await page.get_by_role("button", name="Cancel").click()
        await expect(page.get_by_role("button", name="Enter a key")).to_be_visible()
        await expect(page.locator("#user")).to_be_empty()


async def test_drain_buttons_say_what_has_happened(page):
    questions = []
    page.on("dialog", lambda question: questions.append(question) or question.accept())
    async with rig_of(2, admin_key=ADMIN) as rig:
        await open_as_admin(page, rig)
        first, notice = page.locator("#workers tbody tr").first, page.locator("#notice")
        await page.route("**/drain?*", lambda route: route.abort("timedout"))
        await first.get_by_role("button").click()
        await expect(notice).to_contain_text("may still be drained")
        await drain(rig, rig.workers[0].url)  # The gateway wakes, and acts on the call.
        await expect(notice).to_contain_text("has been drained after all")
        await page.unroute("**/drain?*")

        button = first.get_by_role("button")
        await expect(button).to_have_text("Put back")
        await button.hover()
        for count, label in ((1, "Drain"), (2, "Drain")):  # The page refreshes between the two.
            await page.mouse.down(click_count=count)
            await page.mouse.up(click_count=count)
            await refreshed(page)
            await expect(button).to_have_text(label)
        assert len(questions) == 1 and all(rig.available)

        rig.script(stay_queued)
        held = await rig.post(CHAT, STREAM)
        (busy,) = [worker.url for worker in rig.workers if worker.num_open]
        removal = asyncio.create_task(rig.gateway.pool.remove(busy, timeout_s=60))
        leaving = page.locator("tr", has_text="Being removed")
        await expect(leaving).to_be_visible()
        await expect(leaving.get_by_role("button")).to_have_count(0)
        held.close()
        await removal


@pytest.mark.parametrize("has_file", [True, False])
async def test_restart_is_announced_and_an_open_request_stays_itself(page, tmp_path, has_file):
    config = {"admin_key": ADMIN, **(in_file(tmp_path / "history") if has_file else {})}
    async with running(2) as workers:
        async with gateway_before(workers, **config) as rig:
            await rig.gateway.wait_ready(2)
            await play(rig, request_id="before")
            await drain(rig, workers[0].url)
            await page.goto(rig.url + "/dashboard")
            dialog = await look_up(page, "before")
            await expect(dialog).to_contain_text("Request idbefore")
        async with gateway_before(workers, port=int(rig.url.split(":")[-1]), **config) as rig:
            await rig.gateway.wait_ready(2)
            await play(rig, request_id="after")
            notice = page.locator("#notice")
            await expect(notice).to_contain_text("The gateway restarted")
            await refreshed(page)
            await expect(dialog).to_contain_text("idbefore" if has_file else "no longer has it")
            lost = f"No longer drained: {workers[0].url[7:]}" in await notice.text_content()
            assert lost == rig.available[0] == (not has_file)


async def test_search_finds_any_request_and_a_reload_keeps_the_view(page):
    async with rig_of(1, limits=Limits(max_requests=1)) as rig:
        await play(rig, request_id="req-1")
        answer = await (await rig.post(headers={"X-Request-Id": "req-12"})).json()
        rig.script(stay_queued)
        held = await rig.post(CHAT, STREAM)
        await rig.post(headers={"X-Request-Id": "refused"})
        await page.goto(rig.url + "/dashboard")
        listed, dialog = page.locator("#requests tbody tr"), page.get_by_role("dialog")
        await page.get_by_role("searchbox").fill("req-1")
        await expect(listed).to_have_count(2)
        await expect(dialog).to_be_hidden()
        await page.keyboard.type("2")
        for _ in range(2):
            await page.keyboard.press("Enter")
            await expect(dialog).to_contain_text("Request idreq-12")
            await page.keyboard.press("Escape")
            await expect(dialog).to_be_hidden()
        await expect(await look_up(page, "429")).to_contain_text("refused with HTTP 429")
        await dialog.get_by_role("button", name="Close").click()

        # An id is found wherever the request lies, so also outside the chosen span.
        await page.get_by_label("Time span of the timeline").select_option("300")
        await page.get_by_label("Time span of the page").select_option("From and to…")
        yesterday = f"{datetime.now() - timedelta(days=1):%Y-%m-%d}"
        for label, time in (("From", "14:00"), ("To", "15:30")):
            await page.get_by_label(label, exact=True).fill(f"{yesterday}T{time}")
        await expect(page.locator("#attainment p")).to_contain_text("nothing to measure")
        await expect(await look_up(page, answer["id"])).to_contain_text("Request idreq-12")
        await page.reload()
        await expect(dialog).to_contain_text("Request idreq-12")
        await page.keyboard.press("Escape")
        await expect(page.get_by_role("searchbox")).to_have_value(answer["id"])
        await expect(page.get_by_label("Time span of the timeline")).to_have_value("300")
        await expect(page.get_by_label("To", exact=True)).to_have_value(f"{yesterday}T15:30")
        held.close()


async def test_verdict_is_true_of_a_stall_a_pause_and_an_unstreamed_answer(page, monkeypatch):
    for module in (events, entry, record):
        monkeypatch.setattr(module, "STALL_S", 0.2)

    async def interrupted(seen):
        await seen.stream(chat_chunk({"content": "a"}))
        await asyncio.sleep(0.3)
        is_paused = seen.request.headers["X-Request-Id"] == "paused"
        report(seen, paused_ms=250 * is_paused, num_pauses=int(is_paused))
        return await seen.stream(chat_chunk({"content": "b"}), DONE)

    async with rig_of([worker := coda_worker()], slo=LENIENT) as rig:
        await play(rig, request_id="whole", stream=False)
        worker.script = interrupted
        for name in ("stalled", "paused"):
            await play(rig, request_id=name)
        await page.goto(rig.url + "/dashboard")
        await expect(page.locator("#requests td:nth-child(4)")).to_have_text(["Paused", "Stalled"])
        for name, tone, words in (
            ("stalled", "warn", "met the SLO on average.* Its output stalled for up to"),
            ("paused", "warn", "It was paused once, for 250 ms in all"),
            ("whole", "good", r"not streamed, so the SLO allows 63\.1 s for the whole answer\.$"),
        ):
            dialog = await look_up(page, name)
            await expect(dialog.locator(f".verdict.{tone}")).to_have_text(re.compile(words))
            facts = await dialog.locator("dt").all_text_contents()
            assert {"Arrived", "Duration"} < set(facts)
            assert ("Longest gap" in facts) == (name != "whole")
            await page.keyboard.press("Escape")


async def test_keyboard_keeps_its_place_in_the_timeline_and_the_list(page):
    async def gone(route):
        state = await (await route.fetch()).json()
        await route.fulfill(json=state | {"sessions": {"total": 0, "shown": []}, "listed": []})

    workers = [coda_worker(), MockWorker()]
    async with rig_of(workers, routing=Routing.ROUND_ROBIN, slo=Slo(0, 0)) as rig:
        for session in "ab":
            await play(rig, session=session)
        await page.goto(rig.url + "/dashboard")
        rounds, dialog = page.locator(".round"), page.get_by_role("dialog")
        await expect(rounds).to_have_count(2)
        await page.get_by_label("Time span of the timeline").focus()
        for key in ("Tab", "ArrowDown"):
            await page.keyboard.press(key)
        await page.route("**/state?*", gone)  # As when the requests have slid out of the span.
        await refreshed(page)
        await page.keyboard.press("Enter")
        await expect(dialog).to_contain_text("Where the time went")
        await refreshed(page)
        await page.keyboard.press("Escape")
        await refreshed(page)
        await expect(rounds.last).to_be_focused()

        await page.unroute_all(behavior="wait")
        await page.locator("#requests button").first.focus()
        await page.route("**/state?*", gone)
        await expect(rounds).to_have_count(0)
        await expect(page.get_by_role("region", name="Requests")).to_be_focused()
        await page.unroute_all(behavior="ignoreErrors")


async def test_phone_shows_a_dead_worker_first_and_hostile_names_as_text(page, tmp_path):
    worker = coda_worker([HOSTILE, "W" * 128], preset=HOSTILE, mode=MARKUP)
    async with keyed([worker, other := MockWorker()], tmp_path, slo=Slo(0, 0)) as rig:

        async def with_long_names(route):
            text = await (await route.fetch()).text()
            long_name = "coda-workers.inference.svc.cluster.local"
            await route.fulfill(body=text.replace("//127.0.0.1", f"//{long_name}"))

        await other.kill()
        await until(lambda: not all(rig.available))
        await play(rig, MALLORY, session=MARKUP)
        await page.set_viewport_size({"width": 360, "height": 740})
        headers = (await page.goto(rig.url + "/dashboard")).headers
        assert "require-trusted-types-for" in headers["content-security-policy"]
        await page.route("**/state?*", with_long_names)
        await sign_in(page, MALLORY)
        await expect(
            page.locator("#health").get_by_text(f"{other.port} is down")
        ).to_be_in_viewport()
        await expect(page.locator(".host b")).to_have_text([str(other.port), str(worker.port)])
        await page.locator(".round").click()
        await expect(page.locator(".facts")).to_contain_text(MARKUP)
        assert HOSTILE in await page.locator(".facts").text_content()
        assert HOSTILE in await page.locator(".tool-call").get_attribute("title")
        assert HOSTILE[:64] in await page.locator("#workers").text_content()
        for name in ("#user", ".label bdi", "#requests bdi.name"):
            await expect(page.locator(name)).to_have_text(MARKUP)
        assert await page.locator("img, script").count() == 2  # The logo, and app.js.
        for box in ("html", "#workers", "#policies", "#requests", "dialog"):
            assert await page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth")
        await page.unroute_all(behavior="ignoreErrors")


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
        await expect(page.get_by_text("No requests in the last 60 seconds.")).to_be_visible()
        await page.route("**/state?*", lambda route: route.fulfill(status=502, body="<h1>Proxy"))
        await expect(page.get_by_role("alert")).to_contain_text("(HTTP 502). These figures are")
        await page.unroute("**/state?*")
        await expect(page.get_by_text("Live", exact=True)).to_be_visible()
        await page.route("**/state?*", lambda route: route.abort())
        await expect(page.get_by_role("alert")).to_contain_text("The gateway does not answer.")
        await page.get_by_role("button", name="Pause").click()
        await expect(page.get_by_role("alert")).to_have_text(re.compile(r"answer\. These .*\d\.$"))


async def test_connect_page_shows_the_settings_once_the_key_is_right(page):
    async with rig_of([MockWorker(models=[MARKUP])], api_keys=["right-key"]) as rig:
        await page.goto(rig.url + "/connect")
        await sign_in(page, "wrong-key")
        await expect(page.get_by_role("alert")).to_have_text("The key is wrong.")
        await sign_in(page, "right-key")
        await expect(page.locator("main b")).to_have_text(MARKUP)
        await expect(page.locator("pre").first).to_contain_text(f"ANTHROPIC_BASE_URL={rig.url}")


async def test_lost_prefixes_show_by_cause_user_and_client_with_their_remedies(page, tmp_path):
    async def script(seen):
        report(seen, {"prefill": 4000}, prompt_tokens=60_000)
        return await seen.answer()

    worker = coda_worker()
    worker.script = script
    async with keyed([worker], tmp_path) as rig:
        for key, agent, systems in ((ANN, "codex", "aa"), (MALLORY, "claude-cli", "abc")):
            for system in systems:
                headers = {"x-api-key": key, "User-Agent": agent}
                await rig.round(CHAT, conversation(CHAT, system=system), "s", headers)
                await worker.published()
        await page.goto(rig.url + "/dashboard")
        await sign_in(page, ADMIN)
        await expect(page.locator("#prefixes-summary")).to_have_text(
            "Of 5 requests, 3 had to compute 45,000 tokens again, which took about 12 s. "
            "75% of prompt tokens were cached."
        )
        causes = page.locator("#loss-causes tbody tr")
        await expect(causes).to_contain_text(["Keep the time", "Enlarge --dram"])
        await expect(causes.first.locator(".number")).to_have_text(["2", "30,000", "8 s"])
        await expect(page.locator("#loss-users .name")).to_have_text([MARKUP, "Ann"])
        await expect(page.locator("#loss-clients tbody tr")).to_contain_text(
            ["claude-code75%230,0008 ssystem", "codex"]
        )
        await page.get_by_role("button", name="Sign out").click()
        await sign_in(page, ANN)
        await expect(page.locator("#loss-users .name")).to_have_text(["Ann"])
        await expect(causes).to_have_count(1)
