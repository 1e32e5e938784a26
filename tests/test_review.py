"""What a reviewer sees: the real MLflow UI and the report, in headless Chromium."""

import os
import shutil

import mlflow
import pytest
from playwright.sync_api import expect, sync_playwright

from dropgate import Verdict
from dropgate.evaluation import items
from dropgate.evaluation.flips import FILE_NAME, Flip, write_flips
from dropgate.evaluation.requests import Reply
from dropgate.findings import block
from dropgate.gate.drift import Drift
from dropgate.gate.task import Rule, Score, judge_task
from dropgate.outcome.parts import StageTime
from dropgate.pipeline.approval import approve
from dropgate.pipeline.notification import notification
from dropgate.registry.outbox import Envelope
from dropgate.registry.promotion.alias import roll_back
from dropgate.registry.store import Registry
from dropgate.runtime.processes import free_port
from tests.support.command import run_json, start, wait_for
from tests.support.fleet import fetched
from tests.support.hub import use_own_cache
from tests.support.records import delivered, passed

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")]
HOSTILE = "<img src=x onerror=alert(1)> [here](http://e.example) **bold** a_b </pre><script>alert(2)</script>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUESTION = (
    "Read this first. " + "A farmer sells eggs at the market, and keeps some for her own table. " * 30 + "How many?"
)
TARGET = "The whole of the expected answer, which is a good deal longer than forty characters."
LONG = "It begins here. " + "Then it thinks again. " * 60 + "x" * 300 + " It ends here."
CUT_OFF = """() => [...document.querySelectorAll("body *")].filter(each => each.checkVisibility() && (
    each.getBoundingClientRect().right > document.documentElement.clientWidth + 1
    || (each.clientWidth && !each.matches(".axis") && each.scrollWidth > each.clientWidth + 1)
)).map(each => each.outerHTML.slice(0, 80))"""


def recorded(outcome, scores, reply, flips=()):
    envelope, asked = Envelope.new(), {"prompt": QUESTION[-items.PROMPT_TAIL :], "asked": QUESTION, "target": TARGET}
    rows = (
        items.ItemResult(
            task="sums", item=str(n), document=str(n), score=Score(score), replies={"r": Reply(text=reply)}, **asked
        )
        for n, score in enumerate(scores)
    )
    items.write_items(envelope.folder / items.FILE_NAME, rows)
    write_flips(envelope.folder / FILE_NAME, flips)
    sums = judge_task(Rule(name="sums", items=40, margin=5), list(map(Score, scores)), None)
    envelope.keep(outcome if flips else outcome.model_copy(update={"tasks": (sums,)}))
    outcome = envelope.deliver(Registry())
    envelope.discard()
    return outcome


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("review"), free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DROPGATE_HOME", str(home))
        use_own_cache(patch, home)
        patch.setattr("dropgate.config.tracking.ui_address.__defaults__", (port,))
        for number, model in enumerate(("acme/first", "acme/second", "acme/third")):
            approve(
                Registry(), delivered(passed("chat", model, incumbent_version=number or None)), None, "ana on bench-1"
            )
        roll_back(Registry(), "chat", "tool calls time out")
        waits = recorded(passed("chat", "acme/next", incumbent_version=2).concluded(Verdict.PASS), [1] * 40, "Four.")
        task = judge_task(Rule(name="sums", items=40, margin=5), [Score(n % 2) for n in range(40)], [Score(1)] * 40)
        other = task.model_copy(update={"name": "a_task_of_the_teams_own_with_quite_a_long_name"})
        failed = passed(
            "chat",
            "acme/worse",
            command="dropgate triage acme/worse",
            commit="c" * 40,
            tasks=(task, other),
            findings=(block("regression", HOSTILE, "Read them."),),
            stages=(StageTime(name="evaluate", seconds=1234.5, summary=f"80 of 80 items, digest {'f' * 64}"),),
            drift=Drift(top1_agreement=0.9, kl=0.05, likelihood_lost=0.04, tokens=1444),
        )
        lost = [Flip("sums", str(n), "lost", "incumbent", QUESTION, TARGET, "Four.", LONG) for n in range(2, 40, 2)]
        lost.insert(0, Flip("sums", "0", "lost", "incumbent", "2 + 2?", "4", "Four.", HOSTILE))
        lost.append(lost[0]._replace(task=other.name))
        failed = recorded(failed.concluded(Verdict.FAIL), [n % 2 for n in range(40)], LONG, lost)
    with (
        start("ui", "--port", port, "--no-browser", env={"DROPGATE_HOME": home}) as server,
        sync_playwright() as driver,
    ):
        try:
            wait_for(lambda: fetched(f"http://127.0.0.1:{port}/health"), 180)
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            expect.set_options(timeout=60_000)
            yield home, failed, browser, waits
        finally:
            server.kill()


@pytest.fixture
def page(ui):
    opened = ui[2].new_page(viewport={"width": 2200, "height": 1000})
    opened.route(lambda url: url.startswith("http") and "//127.0.0.1:" not in url, lambda route: route.abort())
    # MLflow opens its assistant beside the page at a first visit to localhost, and never again.
    opened.add_init_script("try { localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = 'true' } catch {}")
    yield opened
    opened.close()


def test_a_runs_page_gives_the_verdict_why_and_what_next_and_leads_to_the_report(ui, page):
    page.goto(ui[1].url)
    for text in ("FAIL at", HOSTILE, "Next: Read them.", "-50.0 points"):
        expect(page.get_by_text(text).first).to_be_visible()
    assert not page.locator("a[href*='e.example'], img[src='x']").count()
    page.goto(page.get_by_role("link", name="Full report").get_attribute("href"))
    expect(page.frame_locator("iframe").get_by_text("Answers that flipped")).to_be_visible()


def test_the_run_table_shows_verdicts_and_filters_by_them(ui, page, monkeypatch):
    monkeypatch.setenv("DROPGATE_HOME", str(ui[0]))
    page.goto(ui[1].url.partition("/#")[0] + Registry().runs.table())
    expect(page.get_by_role("gridcell", name="fail", exact=True)).to_be_visible()
    expect(page.get_by_role("link", name="second").first).to_be_visible()
    page.get_by_role("combobox").first.fill("tags.verdict = 'fail' and tags.slot = 'chat'")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="second")).to_have_count(0)
    expect(page.get_by_role("link", name="worse@ccccccc")).to_be_visible()


def test_a_version_links_to_its_run_its_predecessor_and_its_serve_command(ui, page):
    page.goto(f"{ui[1].url.partition('#')[0]}#/models/chat/versions/2")
    expect(page.get_by_text("vllm serve acme/second")).to_be_visible()
    assert page.get_by_role("link", name="which it replaced").get_attribute("href").endswith("/models/chat/versions/1")
    assert "/runs/" in page.get_by_role("link", name="Its run").get_attribute("href")


def test_the_report_stands_alone_and_the_flips_are_a_table(ui, page, tmp_path):
    home, failed = ui[:2]
    path = run_json("report", failed.run_id, "-o", tmp_path / "report.html", code=0, env={"DROPGATE_HOME": home})[
        "path"
    ]
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"file://{path}")
    assert asked == [f"file://{path}"] and not page.locator("script, img").count()
    assert page.locator(".flip").first.locator("pre").all_inner_texts() == ["2 + 2?", "4", "Four.", HOSTILE]
    assert f"dropgate triage acme/worse@{'c' * 40}" in page.inner_text("body")
    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    table = client.load_table(client.get_run(failed.run_id).info.experiment_id, FILE_NAME, [failed.run_id])
    assert list(table["theirs"]) == ["Four."] * 21


def picture(page, name):
    """For looking at: set PICTURES to a folder."""
    if folder := os.environ.get("PICTURES"):
        page.screenshot(path=f"{folder}/{name}-{page.viewport_size['width']}.png")


def reads_whole(page, frame, name):
    expect(frame.get_by_text("State: ended")).to_be_visible()
    picture(page, name)
    assert frame.evaluate(CUT_OFF) == []
    frame.get_by_role("link", name="20 lost").first.click()
    expect(frame.get_by_role("heading", name="sums: 20 lost")).to_be_in_viewport()
    picture(page, f"{name}-lost")
    frame.get_by_text("10 more").click()
    assert frame.locator("details .flip").last.locator("pre").all_inner_texts() == [QUESTION, TARGET, "Four.", LONG]
    assert frame.evaluate(CUT_OFF) == []


def test_in_mlflows_pane_nothing_of_the_report_is_cut_off_and_a_task_leads_to_its_lost_items(ui, page):
    page.set_viewport_size({"width": 1024, "height": 900})
    page.goto(f"{ui[1].url}/artifacts/report.html")
    expect(page.frame_locator("iframe").get_by_text("State: ended")).to_be_visible()
    reads_whole(page, page.locator("iframe").element_handle().content_frame(), "pane")
    box = page.locator("iframe").bounding_box()
    right_edge = [box["x"] + box["width"] - 2, 500]
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).tagName", right_edge) == "IFRAME"


def test_on_a_phone_the_notifications_link_gives_the_report_whole(ui, page, tmp_path, monkeypatch):
    monkeypatch.setattr("dropgate.reports.report.ui_address", lambda: ui[1].url.partition("/#")[0])
    page.set_viewport_size({"width": 390, "height": 900})
    page.set_content(f"<a href='{notification(ui[1])[1].split()[-1]}'>the link</a>")
    with page.expect_download() as tapped:
        page.get_by_role("link").click()
    tapped.value.save_as(tmp_path / tapped.value.suggested_filename)
    page.goto(f"file://{tmp_path}/report.html")
    reads_whole(page, page.main_frame, "phone")


def test_a_slots_home_page_leads_to_what_waits_and_its_command(ui, page):
    page.set_viewport_size({"width": 1024, "height": 900})
    page.goto(f"{ui[1].url.partition('#')[0]}#/models/chat")
    expect(page.get_by_text("In production:")).to_be_attached()
    picture(page, "home")
    for text in ("tool calls time out", "by ana on bench-1", "vllm serve acme/second", "rolled back"):
        expect(page.get_by_text(text).first).to_be_attached()
    page.goto(page.get_by_role("link", name="1 waits for a decision").evaluate("link => link.href"))
    expect(page.get_by_role("gridcell", name=f"dropgate promote {ui[3].run_id}")).to_be_visible()
    expect(page.get_by_role("link", name="worse")).to_have_count(0)
    picture(page, "waiting")


def test_a_waiting_run_and_a_version_that_was_rolled_back_say_so_first(ui, page):
    page.set_viewport_size({"width": 1024, "height": 900})
    page.goto(ui[3].url)
    expect(page.get_by_text("State: waiting", exact=True)).to_be_in_viewport()
    picture(page, "run")
    page.goto(f"{ui[1].url.partition('#')[0]}#/models/chat/versions/3")
    expect(page.get_by_text("State: rolled back", exact=True)).to_be_attached()
    picture(page, "version")


@pytest.mark.parametrize("width", [1024, 390])
def test_any_two_runs_get_the_same_report(ui, page, tmp_path, width):
    words = ui[3].run_id[:8], "latest", "--report", tmp_path / "two.html"
    page.set_viewport_size({"width": width, "height": 900})
    page.goto(f"file://{run_json('compare', *words, code=1, env={'DROPGATE_HOME': ui[0]})['report']}")
    expect(page.get_by_role("heading", name="worse@ccccccc against next")).to_be_visible()
    picture(page, "compared")
    assert page.locator(".flip").first.locator("pre").all_inner_texts() == [QUESTION, TARGET, "Four.", LONG]
    assert page.evaluate(CUT_OFF) == []
