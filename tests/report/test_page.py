import argparse
import functools
import http.server
import os
import re
import shutil
import subprocess
import threading
from html.parser import HTMLParser
from pathlib import Path

import pytest

from gptmesh.cli import describe
from gptmesh.errors import InputError
from gptmesh.report import write_report

MARKUP = "</pre>\"><img src='pixel.png'><script>document.title = 'ran'</script> &amp; <b>é</b>"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.text = source, set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(tmp_path):
    def run(*folders, output=tmp_path / "report.html"):
        parser = argparse.ArgumentParser()
        describe.add_report(parser)
        describe.report(parser.parse_args([*folders, "--output", str(output)]))
        return Page(output.read_text(encoding="utf-8"))

    return run


@pytest.fixture
def run_full_of_markup(make_run):
    folder = make_run("<b>run", train={1: 5.0, 2: 4.0}, samples=[(2, MARKUP, MARKUP)], note=MARKUP)
    with Path(folder, "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "split": "eval", "<img src=a>/loss": 3}\n')
        log.write('{"step": 2, "split": "train", "grad_norm/<img src=b>": 3}\n')
    return folder


def test_runs_stand_side_by_side_with_the_keys_that_differ(make_run, report):
    page = report(
        make_run("a/run", train={10: 3.0}, validation={5: 2.5, 10: 2.75}, lr=0.1, n_layer=4),
        make_run("b/run", train={20: None}, lr=0.2, n_layer=4),
    )
    assert "a/run" in page.text and "b/run" in page.text
    assert "<th>Training loss</th><td>3</td><td>not finite</td>" in page.source
    assert "<th>Best validation loss</th><td>2.5 at step 5</td><td>–</td>" in page.source
    differing = page.source.partition("keys that differ")[2].partition("</table>")[0]
    assert "<th>lr</th><td>0.1</td><td>0.2</td>" in differing
    assert "n_layer" not in differing


def test_a_long_run_is_thinned_without_hiding_a_spike_or_a_gap(make_run, report):
    losses = dict.fromkeys(range(1, 30_000), 2.0) | {7_777: 9.0, 12_345: None, 23_456: 1.0}
    page = report(make_run(train=losses))
    lines = re.findall(r'<polyline points="([^"]*)"', page.source)
    heights = [corner.split(",")[1] for line in lines for corner in line.split()]
    assert len(heights) < 2_000
    assert len(set(heights)) == 3
    assert page.source.count('class="gap"') == 1


def test_a_run_that_has_logged_nothing_still_has_a_page(make_run, report):
    assert "No metrics have been logged yet" in report(make_run()).text


def test_text_from_a_run_stays_text(run_full_of_markup, report):
    page = report(run_full_of_markup)
    assert not page.tags & {"img", "script", "b"}
    assert MARKUP * 2 in page.text


def test_a_sample_that_is_not_unicode_is_still_shown(make_run, report):
    assert r"a\ud83d" in report(make_run(samples=[(1, "a", "\ud83d")])).text


def test_an_earlier_report_is_replaced(make_run, report):
    report(make_run("earlier"))
    assert "later" in report(make_run("later")).text


@pytest.mark.parametrize("name", ["metrics.jsonl", "evaluator", "notes.html"])
def test_nothing_else_is_replaced(make_run, report, name):
    folder = Path(make_run(train={1: 2.0}))
    (folder / "notes.html").write_text("<!doctype html>\n" + "<p>Mine.</p>" * 20)
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    with pytest.raises(InputError, match="is not a report"):
        report(str(folder), output=folder / name)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_an_output_in_a_missing_folder_is_bad_input(make_run, report, tmp_path):
    with pytest.raises(InputError, match="folder that exists"):
        report(make_run(), output=tmp_path / "missing" / "report.html")


@pytest.mark.slow
def test_a_browser_shows_markup_as_text_and_fetches_nothing(run_full_of_markup, report, tmp_path):
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    report(run_full_of_markup)
    requested = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            browser = subprocess.run(
                [
                    chromium,
                    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
                    *("--disable-background-networking", "--disable-component-update"),
                    *("--disable-sync", "--no-proxy-server", "--enable-logging=stderr"),
                    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
                    f"--user-data-dir={tmp_path / 'profile'}",
                    "--dump-dom",
                    f"http://127.0.0.1:{server.server_port}/report.html",
                ],
                capture_output=True,
                encoding="utf-8",
                check=True,
                timeout=120,
            )
        finally:
            server.shutdown()
    page = Page(browser.stdout)
    assert MARKUP * 2 in page.text
    assert "polyline" in page.tags and not page.tags & {"img", "script", "b"}
    assert requested == ["/report.html"]
    assert ":CONSOLE" not in browser.stderr  # Where a blocked fetch or a bad SVG is reported.


def test_a_figure_from_an_earlier_step_carries_that_step(make_run, tmp_path):
    run = make_run(train={10: 3.5, 30: 1.5}, validation={10: 2.25, 20: 2.75})
    write_report([run], str(tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<td>2.75 at step 20</td>" in page and "<td>1.5</td>" in page
