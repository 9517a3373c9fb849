"""The dashboard in headless Chromium, against a real server."""

import re
import shutil
import time
from contextlib import contextmanager

import pytest
from dashboard import chromium
from playwright.sync_api import expect
from steering import in_thread

from hotzone.compression.policy import Policy
from hotzone.server.api.access import Access
from hotzone.server.chat.service import Chat
from hotzone.server.dashboard import texts
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.sizes import format_size
from support import Served, agent_session, eventually, numbered, real_template, source_file, tool

MARKUP = "<img src=x onerror=\"document.title='run'\"><b id=injected>"
TOOLS = [tool("bash", command="string"), tool(MARKUP)]
FILE = ("cat -n a.py", numbered(source_file(20)))
SECRET = "open-sesame"
expect.set_options(timeout=30_000)


def with_secret(url):
    server = Served(url)
    server.http.headers["x-dashboard-secret"] = SECRET
    return server


@pytest.fixture(scope="module")
def engine(quick_model):
    with Engine(EngineSettings(quick_model, dtype="float32", kv_cache_memory=2**23, max_model_len=3072)) as running:
        yield running


@pytest.fixture
def serve(engine):
    @contextmanager
    def serving(keys=()):
        chat = Chat(engine, real_template("qwen3"), policy=Policy(added=["gutters", "line-numbers"]))
        with in_thread(chat, Access(keys, dashboard_secret=SECRET), MARKUP) as url:
            yield with_secret(url)

    engine.clear_cache()
    return serving


@pytest.fixture
def page():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with chromium() as browser:
        opened, errors = browser.new_page(), []
        opened.on("pageerror", errors.append)
        opened.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url))
        yield opened
        assert not errors


def turn(server, messages, tools=TOOLS, key="none", **fields):
    body = {"messages": messages, "tools": tools, "max_tokens": 1, **fields}
    return server.http.post("/v1/chat/completions", json=body, headers={"x-api-key": key}).json()["hotzone"]


def test_cold_warm_and_changed_turns_appear_with_the_figures_of_the_api(serve, page):
    with serve() as server:
        page.goto(f"{server.url}/#secret={SECRET}")
        expect(page.locator("#conversations")).to_contain_text("No turns yet")
        reports = [
            turn(server, agent_session(system="It is Monday.")),
            turn(server, agent_session(FILE, system="It is Monday.")),
            turn(server, agent_session(FILE, ("ls", "a.py"), system="It is Tuesday.")),
        ]
        assert [report["turn"] for report in reports] == ["cold", "warm", "changed"]
        rows = page.locator(".row")
        expect(rows).to_have_count(3)  # without a reload
        for row, report in zip(rows.all(), reports, strict=True):
            expect(row.locator(".tag")).to_have_text(report["turn"])
            expect(row).to_contain_text("{reused_tokens:,} reused · {computed_tokens:,} computed".format(**report))
            if report["miss"]:
                expect(row).to_contain_text(report["miss"]["detail"], ignore_case=True)
        last = reports[-1]
        expect(rows.last).to_contain_text(f"{last['original_tokens'] - last['prompt_tokens']:,} compressed away")
        billed = sum(report["computed_tokens"] + report["reused_tokens"] / 10 for report in reports)
        expect(page.locator("#totals")).to_contain_text(f"{round(billed):,} tokens")
        expect(page.locator("#memory td").nth(2)).to_have_text(format_size(server.device_cache()["bytes"]["cached"]))
        expect(page.locator("#memory .legend")).to_contain_text("Fix the bug.")

        rows.last.click()
        details = page.locator("#turn")
        expect(details).to_contain_text(f"left the cached one at token {last['reused_tokens']:,}")
        expect(details.locator("del")).to_contain_text("Monday")
        expect(details.locator("ins")).to_contain_text("Tuesday")
        expect(details).to_contain_text(f"What fills the context: {last['prompt_tokens']:,} tokens")
        expect(details.locator(".warning")).to_have_count(0)
        details.locator("summary", has_text="cat -n a.py").click()
        expect(details.locator("pre")).to_have_count(2)
        sent, given = details.locator("pre").all_text_contents()
        assert sent == FILE[1] and given.startswith("[some line numbers are left out")


def test_markup_stays_text_and_a_crowded_turn_is_usable_on_a_narrow_dark_screen(serve, page):
    messages = agent_session(((MARKUP, {"path": MARKUP}), MARKUP), FILE, system=MARKUP, task=MARKUP + " word" * 400)
    with serve() as server:
        turn(server, messages, TOOLS[:1])
        assert turn(server, messages)["prompt_tokens"] > 0.7 * 3072
        page.set_viewport_size({"width": 360, "height": 700})
        page.emulate_media(color_scheme="dark")
        page.goto(f"{server.url}/#secret={SECRET}")
        expect(page.locator(".warning")).to_contain_text("70%")
        while (closed := page.locator("#turn details:not([open]) > summary")).count():
            closed.first.click()
        for place in (
            "#about",
            "#memory .legend",
            "article h3",
            ".row >> nth=1",
            ".parts >> nth=1",
            "#turn pre >> nth=0",
        ):
            expect(page.locator(place)).to_contain_text(MARKUP)
        assert (page.locator("#injected, main img").count(), page.title()) == (0, "hotzone")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 20, 23)"


def test_each_key_sees_only_its_own(serve, page):
    with serve(["first", "second"]) as server:
        turn(server, agent_session(task="The first secret."), key="first")
        assert server.http.get("/dashboard/overview").status_code == 401
        theirs = {"x-api-key": "second"}
        assert server.http.get("/dashboard/turns/1/messages/1", headers=theirs).status_code == 404
        overview = server.http.get("/dashboard/overview", headers=theirs).json()
        assert (overview["turns"], overview["holdings"], overview["totals"]["turns"]) == ([], {"attention": []}, 0)
        page.goto(f"{server.url}/#secret={SECRET}")
        for key, place, text in (("wrong", "#status", "not valid"), ("first", "#conversations", "The first secret.")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator(place)).to_contain_text(text)


def everything_shown(server):
    paths = "overview", "turns/1", "turns/1/messages/1"
    return "".join(server.http.get(f"/dashboard/{path}").text for path in paths)


def test_text_is_bounded_and_goes_with_the_cache_while_the_figures_stay(serve, monkeypatch):
    monkeypatch.setattr(texts, "_TEXT_BYTES", 60_000)
    with serve() as server:
        for forget in (
            lambda: server.http.delete("/cache"),
            lambda: [turn(server, agent_session(task=f"{n} word" * 200)) for n in range(20)],
        ):
            number = server.http.get("/dashboard/overview").json()["totals"]["turns"] + 1
            turn(server, agent_session(task="A secret."))
            assert "A secret." in server.http.get(f"/dashboard/turns/{number}").text
            forget()
            assert server.http.get(f"/dashboard/turns/{number}").status_code == 404
            assert "secret" not in everything_shown(server)
        assert len(server.http.get("/dashboard/overview").json()["turns"]) == 22


def test_text_expires_though_it_is_being_looked_at(quick_model):
    settings = EngineSettings(quick_model, dtype="float32", kv_cache_memory=2**22, cache_ttl=2)
    with (
        Engine(settings) as engine,
        in_thread(Chat(engine, real_template("qwen3")), Access(dashboard_secret=SECRET)) as url,
    ):
        server = with_secret(url)
        turn(server, agent_session(task="A secret."))
        ended = time.monotonic()
        eventually(lambda: "secret" not in everything_shown(server))
        assert time.monotonic() - ended > 1


def test_the_estimate_for_compression_is_what_turning_it_off_really_costs(serve):
    work = [FILE, ("ls", "a.py"), FILE]
    with serve(["off", "cache"]) as server:
        totals = {}
        for mode in ("off", "cache"):
            for steps in range(3):
                turn(server, agent_session(*work[:steps]), key=mode, compression=mode)
            totals[mode] = server.http.get("/dashboard/overview", headers={"x-api-key": mode}).json()["totals"]
    assert totals["cache"]["billed_without_compression"] == totals["off"]["billed_tokens"]
    assert totals["cache"]["seconds_saved_by_compression"] > totals["off"]["seconds_saved_by_compression"] == 0


@pytest.mark.parametrize(
    ("keys", "salt", "shown"), [([], None, False), (["none"], "tenant", False), (["none"], None, True)]
)
def test_without_the_secret_one_sees_only_what_ones_key_sent_without_a_salt(serve, keys, salt, shown):
    with serve(keys) as server:
        turn(server, agent_session(task="A secret."), cache_salt=salt)
        server.http.headers["x-api-key"] = "none"
        assert "A secret." in everything_shown(server)
        server.http.headers["x-dashboard-secret"] = "a guess"
        assert ("A secret." in everything_shown(server)) == shown
        assert len(server.http.get("/dashboard/overview").json()["turns"]) == 1


def test_the_printed_link_shows_text_and_the_bare_address_only_figures(server, page):
    turn(server, agent_session(task="A private task."), None)
    page.goto(server.url)
    expect(page.locator("#locked")).to_be_visible()
    expect(page.locator(".row").first).to_be_visible()
    assert "A private task." not in page.content()
    page.goto(re.search(r"Dashboard +(\S+)", server.log.read_text())[1])
    expect(page.locator("#conversations")).to_contain_text("A private task.")
    expect(page.locator("#locked")).to_be_hidden()
    assert page.url == f"{server.url}/"
