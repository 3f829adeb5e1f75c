"""What the page and the terminal show of drafts and their revisions."""

import pytest

from anchordlm import load_results
from anchordlm.cli.display import show_results

DRAFT = "s = '😀<b>'\nx = a - b\n" + "pass\n" * 40
SECOND = DRAFT.replace("-", "+")
REVISIONS = [
    {"draft": DRAFT, "gaps": [{"start": 17, "end": 18, "length": 1, "filling": "+"}]},
    {
        "draft": SECOND,
        "gaps": [
            {"start": 6, "end": 9, "length": 0, "filling": ""},
            {"start": 20, "end": 20, "length": 2, "filling": "<i>"},
        ],
    },
]


@pytest.fixture(scope="module")
def revised_run(evaluate, cell):
    """The policy mends the first task in two rounds, and keeps the second's draft."""
    cells = [cell("none", 0, tasks=2, description="the draft as it is"), cell("policy", 1, tasks=2, anchor_share=0.99)]
    (_, drafts), (_, (mended, kept)) = cells
    for record in (*drafts, kept):
        record |= {"text": DRAFT, "proposal": "keep the draft", "forward_passes": 0, "tokens": [DRAFT], "set_at": [0]}
    for record, tries in ((mended, 4), (kept, 1)):
        record |= {"tries": tries, "forward_passes": 13, "anchors": [{"text": "s = ", "position": 0}]}
    mended |= {"revisions": REVISIONS, "proposal": "'-' -> '+'"}
    return evaluate(cells, split="test", seeds=[0])


def test_the_viewer_shows_each_round_and_a_kept_draft(visit, revised_run):
    page = visit(revised_run, width=390)
    first, second = page.locator(".round").all()
    assert [first.locator(tag).all_text_contents() for tag in ("del", "ins")] == [["-"], ["+"]]
    assert [second.locator(tag).all_text_contents() for tag in ("del", "ins")] == [["<b>"], ["<i>"]]
    assert first.locator("pre").text_content() == "s = '😀<b>'\nx = a -+ b\n" + "pass\n" * 10 + "[30 more lines stay]"
    assert page.locator(".pins").all_text_contents() == ["", "revised in 2 rounds, 4 tries"]
    assert page.is_visible("#rounds-legend") and page.evaluate("document.documentElement.scrollWidth") == 390
    page.fill("#search", "kept")
    assert page.locator(".pins").last.text_content() == "the draft is kept, 1 try"
    assert page.locator(".canvas").all_text_contents() == [DRAFT, DRAFT] and not page.is_visible("#rounds-legend")


def test_the_page_speaks_of_drafts_and_tries_and_not_of_placing_anchors(visit, revised_run):
    page = visit(revised_run)
    text = page.inner_text("main")
    assert "with the draft as it is" in page.inner_text("h1") and "13.0 forward passes on a task, and 2.5 tries" in text
    assert not any(words in text for words in ("no anchor", "anchors supply", "anchors land", "Invalid"))
    assert {"Draft", "Try"} <= set(page.locator("#terms dt").all_inner_texts())
    header, *lines = (line.split(",")[-2:] for line in (revised_run / "tables/results.csv").read_text().splitlines())
    assert header == ["passes", "tries"] and lines == [["0.0", "0.0"], ["13.0", "2.5"]]


def test_the_terminal_shows_them_too(revised_run, capsys):
    show_results(load_results(revised_run), revised_run)
    printed = " ".join(capsys.readouterr().out.split())
    assert "passes runs" in printed and "13.0 2.5" in printed and "none the draft as it is" in printed
    assert "no anchor" not in printed and "no-anchor" not in printed
