"""The page and the dashboards, in a real browser that can reach nothing but this test's server."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support import records, write_records

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = (
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
HOSTILE = "</script><img src=x onerror=alert(1)><b>é"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH"),
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def opened(browser, cli):
    @contextmanager
    def report(directory):
        assert cli("report", str(directory)).code == 0
        page, problems = browser.new_page(offline=True), []
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda asked: asked.url.startswith("http") and problems.append(asked))
        page.goto((directory / "report.html").as_uri())
        expect(page.locator(".chart:has(.main-svg)")).to_have_count(page.locator(".chart").count())
        yield page
        page.close()
        assert problems == []

    return report


@pytest.mark.parametrize(
    ("name", "charts"),
    {
        "run": ["Stages", "Timeline", "Memory per process", "Start-up", "Predicted for other"],
        "sweep": ["against loader.num_workers", "by both keys", "against memory"],
        "ranks": ["Ranks"],
        "ladder": ["The ladder"],
        "tensor_load": ["Loading checkpoints, warm"],
    }.items(),
)
def test_the_page_draws_what_the_run_has(name, charts, opened, stored):
    with opened(stored / "schema1" / name) as page:
        for title in charts:
            panel = page.locator("section", has=page.locator("h3", has_text=title)).first
            expect(panel.locator(".trace, .hm").first).to_be_attached()
        assert page.locator("h3", has_text="The ladder").count() == (name == "ladder")


def test_a_sweeps_page_has_each_note_once(opened, stored):
    with opened(stored / "schema1/sweep") as page:
        expect(page.get_by_text("The rate drifted")).to_have_count(1)


def test_nothing_is_called_lost_where_there_is_no_step(opened, stored):
    with opened(stored / "schema1/ladder") as page:
        expect(page.locator(".figures .card", has_text="lost to data")).not_to_contain_text("%")


def test_the_page_has_a_findings_path_and_a_flame_graph(opened, stored):
    with opened(stored / "faulty/repeated_work") as page:
        panel = page.locator("section", has=page.locator("h3", has_text="Flame graph")).first
        expect(panel.locator(".bartext", has_text="filter_bank (faulty.py:").first).to_be_visible()
        expect(page.get_by_text("np.cos(np.outer(").first).to_be_visible()


def test_users_text_stays_text_and_a_failed_job_shows_its_error(opened, stored, tmp_path):
    for job in range(2):
        header, *body, summary = records(stored / "schema1/run")
        header["swept"] = {"dataset.root": f"{job}{HOSTILE}"}
        body = json.loads(json.dumps(body).replace('"Resize"', json.dumps(HOSTILE)))
        ending = {"status": "failed", "error": f"KeyError: {HOSTILE}\nmore"} if job else {}
        write_records(tmp_path / str(job), [header, *body, summary | ending])
    with opened(tmp_path) as page:
        assert page.locator("main img").count() == 0
        expect(page.locator(".finding", has_text=f"KeyError: {HOSTILE}")).to_be_visible()
        assert any(
            text.startswith("</script><img")
            for text in page.locator(".ytick text").all_text_contents()
        )


@contextmanager
def tensorboard(folder):
    options = ["--logdir", folder, "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line)))
        finally:
            server.kill()


def test_tensorboard_shows_a_sweeps_scalars_hparams_and_findings(browser, stored, cli):
    folder = stored / "schema1/sweep"
    cli("report", str(folder))
    rates = [records(folder / str(job), "summary")[0]["samples_per_s"] for job in range(6)]
    with tensorboard(folder / "tensorboard") as url:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(url + "#hparams")
        rows = page.locator("tf-hparams-table-view vaadin-grid-cell-content")
        for rate in rates:
            expect(rows.filter(has_text=f"{rate:.5g}").first).to_be_attached()
        page.goto(url + "#custom_scalars")
        expect(page.locator("tf-custom-scalar-multi-line-chart-card svg").first).to_be_visible()
        expect(page.get_by_text("num_workers=2,batch_size=8").first).to_be_attached()
        page.goto(url + "#text")
        expect(page.get_by_text("Training waits for data").first).to_be_visible()
        page.close()
