"""The page as a whole in Chromium: what it explains, and how it fares on a phone, in the dark and on paper."""

import csv
import io
import re
import shutil
import subprocess
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from PIL import Image

RUNS = ["hostile_run", "seeds_run", "sweep_run", "wide_run"]
SMALLEST_TEXT = """texts => Math.min(...texts.filter(text => text.checkVisibility()).map(text => {
    const { a, b } = text.getScreenCTM();
    return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
}))"""
CELL_EDGES = """rows => rows.map(row => [...row.cells].filter(cell => cell.checkVisibility()).map(cell => {
    const { left, right } = cell.getBoundingClientRect();
    return { left, right, text: cell.textContent, spills: cell.scrollWidth > cell.clientWidth + 1 };
}).sort((one, other) => one.left - other.left))"""


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


def test_the_page_explains_its_terms_tasks_and_arms(visit, seeds_run):
    page = visit(seeds_run)
    assert page.locator(".lede b").all_inner_texts() == ["backbone", "anchor", "policy"]
    terms = dict(zip(*(page.locator(f"#terms {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert "pinned at a position" in terms["Anchor"] and "diffusion language model" in terms["Backbone"]
    assert "It is the language model org/tiny." in terms["Policy"]
    assert "GSM8K's school maths" in terms["Tasks"] and "Prompt 0." in terms["Tasks"]
    arms = [line.split("\t") for line in page.locator("#arms tbody tr").all_inner_texts()]
    assert arms[1] == ["warm_start", "the policy before GRPO", "Did reinforcement learning add anything?"]
    assert arms[3][:2] == ["__proto__", "every answer ends alike"]
    assert not re.search(r"(?i)\bfixed\b", page.inner_text("#rollouts"))


def test_setup_has_the_policy_its_training_the_date_and_the_version(visit, seeds_run):
    page = visit(seeds_run)
    facts = dict(zip(*(page.locator(f"#setup {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (facts["Date"], facts["AnchorDLM version"], facts["Training seeds"]) == ("2026-12-30", "9.9", "0, 1, 2")
    assert facts["Policy"] == 'kind="writer", model="org/tiny", revision="abc123"'
    assert facts["GRPO"] == "learning_rate=0.001, steps=40"
    assert '"max_tokens": 7' in facts["Rewards"] and "hunter2" not in page.content()


def test_each_seed_has_its_score_and_its_curve_from_the_warm_start(visit, seeds_run):
    page = visit(seeds_run)
    line = page.locator("#table-results .policy td:not(.bar)").all_inner_texts()
    assert line[:7] == ["policy", "12", "75.0", "25.0", "75.0", "100.0", "50.0"]
    assert "are over tasks, not over seeds" in page.inner_text("#results")
    assert page.locator("#training .legend li").all_inner_texts() == ["seed 0", "seed 1", "seed 2"]
    validation, reward = page.locator("#training .plot").all()
    assert "warm start (step 0)" in validation.locator("text").all_text_contents()
    assert validation.locator("path[clip-path][style*=dasharray]").count() == 3
    assert "0" in reward.locator("text").all_text_contents()
    gain, *conclusions = page.locator("#training .findings li").all_inner_texts()
    assert gain.startswith("Reinforcement learning's own gain is +25.0 points")
    assert conclusions == [f"Seed {seed}: It rose by {seed}." for seed in range(3)]


def test_sweeps_share_a_scale_and_mark_the_recipes_setting(visit, sweep_run):
    page = visit(sweep_run)
    panels = [plot.locator("text").all_text_contents() for plot in page.locator("#sweeps .plot").all()]
    assert len(panels) == 4 and len({tuple(text for text in texts if "%" in text) for texts in panels}) == 1
    assert [texts[texts.index("(recipe)") - 1] for texts in panels] == ["4", "confidence"] * 2
    assert all("baseline" in texts for texts in panels)
    assert "no anchor at the recipe's own setting" in page.text_content("#sweeps details")


def test_markup_stays_text(visit, hostile_run):
    page = visit(hostile_run)
    assert page.locator("script").count() == 2 and page.locator("img, td b, svg b, pre b").count() == 0
    drawn = page.locator("#compute .legend li").all_text_contents()
    assert {"</script><b>x", "=1+1", "$x_1$ & 50%", "policy · _a|b", "policy · \\ud800\\x00\\x1b漢"} <= set(drawn)
    assert "</script><b>x" in page.locator("#table-results td").all_text_contents()
    assert "<img src=x onerror=alert(1)>" in page.text_content("#prompt")
    assert "$x_1$ & 50%" in page.locator("#sweeps svg text").all_text_contents()
    assert "round 1" in page.locator("#training .legend li").all_text_contents()
    assert page.evaluate("document.documentElement.scrollWidth") <= 1366


def test_downloads_are_the_files_in_tables(visit, hostile_run):
    page = visit(hostile_run)
    for name in ("results.md", "results.csv", "results.tex"):
        with page.expect_download() as download:
            page.click(f'a[download="{name}"]')
        assert download.value.path().read_bytes() == (hostile_run / "tables" / name).read_bytes()


@pytest.mark.parametrize("section", ["compute", "failures", "probes"])
def test_a_plot_is_saved_on_white_with_its_legend_even_in_the_dark(visit, hostile_run, section):
    page = visit(hostile_run, color_scheme="dark")
    figure, saved = page.locator(f"#{section} figure").last, {}
    for suffix in ("svg", "png"):
        with page.expect_download() as download:
            figure.locator(f"[data-save={suffix}]").first.click()
        assert re.fullmatch(rf"{section}-[a-z0-9-]+\.{suffix}", download.value.suggested_filename)
        saved[suffix] = download.value.path().read_bytes()
    svg = ElementTree.fromstring(saved["svg"])
    assert svg[0].get("fill") == "#ffffff" and b"var(--" not in saved["svg"]
    assert set(figure.locator("h3, .legend li").all_text_contents()) <= set(svg.itertext())
    used = {
        value[1:] for node in svg.iter() for name, value in node.items() if name.endswith("href") and value[0] == "#"
    }
    assert used <= {node.get("id") for node in svg.iter()}
    image = Image.open(io.BytesIO(saved["png"])).convert("RGBA")
    assert image.width > 1400 and image.getpixel((0, 0)) == (255, 255, 255, 255)
    assert image.convert("L").getextrema()[0] < 100


@pytest.mark.parametrize("run", RUNS)
def test_a_phone_shows_the_change_first_no_cell_over_another_and_legible_plots(visit, request, run):
    page = visit(request.getfixturevalue(run), width=390)
    assert page.locator("h1").bounding_box()["y"] < page.locator(".lede").bounding_box()["y"]
    headings, *rows = page.locator("#table-results tr:has(.name)").evaluate_all(CELL_EDGES)
    assert [cell["text"] for cell in headings[1:3]] == ["change", "success %"]
    for cells in (headings, *rows):
        assert [cell["left"] for cell in cells] == [cell["left"] for cell in headings]
        assert all(one["right"] <= other["left"] + 0.5 for one, other in pairwise(cells))
        assert not any(cell["spills"] for cell in cells)

    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    score = page.locator("#table-results th", has_text="success %").bounding_box()
    assert score["x"] + score["width"] <= 390 - 14
    assert page.locator(".plot text").evaluate_all(SMALLEST_TEXT) >= 10


@pytest.mark.parametrize("width", [390, 1366])
def test_no_pinned_heading_draws_over_the_top_bar(visit, hostile_run, width):
    page = visit(hostile_run, width=width)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    covered = page.locator("thead th:visible").evaluate_all(
        """headings => headings.map(heading => {
            scrollBy(0, heading.getBoundingClientRect().top - 10);
            return document.elementFromPoint(heading.getBoundingClientRect().left + 4, 20)?.closest("th")?.textContent;
        })"""
    )
    assert len(covered) > 20 and not any(covered)


def test_a_phone_shows_a_long_tasks_outcome_and_its_whole_name(visit, evaluate, cell):
    cells = [cell("none", 0, tasks=1), cell("policy", 1, tasks=1)]
    name = "last/above-0/minus-6/avoid-construct-comprehension"
    for _, (record,) in cells:
        record["task_id"] = name
    page = visit(evaluate(cells), width=390)
    assert page.input_value("#task").startswith("gained: ") and page.locator("#task").bounding_box()["width"] > 200
    assert name in page.inner_text("#case-name") and page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_dark_theme_reaches_the_plots_but_not_paper(visit, hostile_run):
    page = visit(hostile_run, color_scheme="dark")

    def colours(selector, name):
        found = page.locator(selector).evaluate_all(f"nodes => nodes.map(node => getComputedStyle(node).{name})")
        return [brightness(colour) for colour in found if colour.startswith("rgb")]

    assert max(colours("body, nav, th, tr, .pane, .token, select, #search", "backgroundColor")) < 80
    assert min(colours(".plot text", "fill") + colours("h1, td, .note, .canvas", "color")) > 130
    assert max(colours(".plot svg path", "fill")) < 200
    page.emulate_media(media="print")
    assert colours("body", "backgroundColor") == [255] and max(colours(".plot text", "fill")) < 130


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext on the PATH")
@pytest.mark.parametrize("run", ["seeds_run", "sweep_run", "wide_run"])
def test_every_number_of_every_table_is_printed(visit, request, run):
    folder = request.getfixturevalue(run)
    page = visit(folder, width=703)  # A4, less its margins
    command = ["pdftotext", "-layout", "-", "-"]
    printed = set(subprocess.check_output(command, input=page.pdf(format="A4")).decode().split())
    cells = (
        cell
        for path in folder.glob("tables/*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    )
    numbers = {word for cell in cells for word in cell.lstrip("'").split() if re.fullmatch(r"[-+.e\d]+", word)}
    assert len(numbers) > 10 and numbers <= printed
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 703
