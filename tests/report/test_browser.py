import shutil

import pytest

from anchordlm.report.page import write_report
from anchordlm.utils.storage import write_lines, write_versioned

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def browser(made_up):
    with made_up.chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a folder's report, and fails the test on any error, dialog or request for another file."""
    page, faults = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda request: request.url.endswith("/report.html") or faults.append(request.url))

    def open_report(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not faults


@pytest.fixture(scope="module")
def small_run(tmp_path_factory, row):
    """The anchor fixes a task with a hole, and breaks one that was saved without its tokens."""
    folder = tmp_path_factory.mktemp("small")
    hole = {"task_id": "hole", "prompt": {"prefix": "x = ", "suffix": " # end", "length": 3}}
    anchors = [{"text": "+", "position": 1}]
    rollouts = [
        row("none", 0, **hole, success=False, tokens=["a", "-", None], set_at=[2, 1, 3], detail="assert x == 3"),
        row("policy", 0, **hole, success=True, tokens=["a", "+", "b"], set_at=[1, 0, 2], anchors=anchors),
        row("none", 0, task_id="old", prompt="Write.", success=True, text="good"),
        row("policy", 0, task_id="old", success=False, passed=True, text="bad", constraints=["use name y"]),
    ]
    write_lines(folder / "rollouts.jsonl", rollouts)
    write_versioned(
        folder / "results.json", "results", {"rows": [row(arm, 0.5, tasks=2) for arm in ("none", "policy")]}
    )
    write_report(folder)
    return folder


def unmasked(page):
    return ["".join(pane.locator(".token:not(.masked)").all_text_contents()) for pane in page.locator(".pane").all()]


def test_stepping_by_slider_keys_and_play(visit, small_run):
    page = visit(small_run)
    assert page.locator(".canvas").all_text_contents() == ["x = a- # end", "x = a+b # end"]
    assert page.locator(".pane .anchor").all_text_contents() == ["+"]
    assert page.text_content(".detail") == "assert x == 3"
    page.fill("#step", "0")
    assert unmasked(page) == ["", "+"]
    page.press("#step", "ArrowRight")
    assert unmasked(page) == ["-", "a+"]
    assert page.text_content("#step-label") == "step 1 of 3"
    page.clock.install()
    page.press("#viewer", " ")
    page.clock.run_for(5000)
    assert unmasked(page) == ["a-", "a+b"] and page.text_content("#play") == "Play"


def test_filters_and_rollouts_without_tokens(visit, small_run):
    page = visit(small_run)
    page.click("[data-filter=broken]")
    assert page.locator("#task option").all_text_contents() == ["old (broken)"]
    assert page.locator(".canvas").all_text_contents() == ["good", "bad"]
    assert page.text_content(".detail") == "Required: use name y"
    assert page.is_hidden("#player")
    page.click("[data-filter=all]")
    page.keyboard.press("ArrowDown")
    assert page.input_value("#task") == "old (broken)"
    page.select_option("#row", "none")
    assert page.locator(".pane").count() == 1 and page.is_hidden("[data-filter=fixed]")


def test_markup_stays_text(visit, hostile_run):
    page = visit(hostile_run)
    assert page.locator("script").count() == 2 and page.locator("img, td b, svg b, pre b").count() == 0
    drawn = page.locator("#compute svg text").all_text_contents()
    assert {"</script><b>x", "=1+1", "$x_1$ & 50%", "policy · _a|b", "policy · \\ud800\\x00\\x1b漢"} <= set(drawn)
    assert "</script><b>x" in page.locator("#table-results td").all_text_contents()
    assert "<img src=x onerror=alert(1)>" in page.text_content("#prompt")
    assert "round 1" in page.locator("#training svg text").all_text_contents()
    assert page.evaluate("document.documentElement.scrollWidth") <= 1366


def test_downloads_are_the_files_in_tables(visit, hostile_run):
    page = visit(hostile_run)
    for name in ("results.md", "results.csv", "results.tex"):
        with page.expect_download() as download:
            page.click(f'a[download="{name}"]')
        assert download.value.path().read_bytes() == (hostile_run / "tables" / name).read_bytes()
