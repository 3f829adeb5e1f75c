"""The viewer of rollouts, in Chromium."""

import json
import re
import shutil
from urllib.parse import quote

import pytest

from anchordlm import Cases, Task
from anchordlm.report.page import write_report
from anchordlm.rewards import verdicts
from anchordlm.utils.storage import write_lines, write_versioned

MARKUP = '</script><img src=x onerror="alert(1)">&row=#%'
STILL = """async () => {
    for (let still = 0, top = scrollY; still < 3; top = scrollY) {
        await new Promise(requestAnimationFrame);
        still = top === scrollY ? still + 1 : 0;
    }
}"""


def build(folder, rows, rollouts):
    write_lines(folder / "rollouts.jsonl", rollouts)
    write_versioned(folder / "results.json", "results", {"rows": rows})
    return write_report(folder).parent


@pytest.fixture(scope="module")
def small_run(tmp_path_factory, row):
    """The anchor gains a task with a hole, and loses one that was saved without its tokens."""
    hole = {"task_id": "hole", "prompt": {"prefix": "x = ", "suffix": " # end", "length": 3}}
    anchors = [{"text": "+", "position": 1}]
    rollouts = [
        row("none", 0, **hole, success=False, tokens=["a", "-", None], set_at=[2, 1, 3], detail="assert x == 3"),
        row("policy", 0, **hole, success=True, tokens=["a", "+", "b"], set_at=[1, 0, 2], anchors=anchors),
        row("none", 0, task_id=MARKUP, prompt="Write.", success=True, text="good"),
        row("policy", 0, task_id=MARKUP, success=False, passed=True, text="bad", constraints=["use name y"]),
    ]
    return build(tmp_path_factory.mktemp("small"), [row(arm, 0.5, tasks=2) for arm in ("none", "policy")], rollouts)


def unmasked(page):
    return ["".join(pane.locator(".token:not(.masked)").all_text_contents()) for pane in page.locator(".pane").all()]


def picked(page):
    """The row, task and seed in `seeds_run` that the controls name, once the last pane is seen to agree."""
    arm, task, seed = page.locator(".pane").last.locator(".token").first.text_content().split()
    assert page.input_value("#row") == arm and page.input_value("#task").endswith(f": t/{task}, seed {seed}")
    return arm, int(task), int(seed)


def test_stepping_by_slider_keys_and_play(visit, small_run):
    page = visit(small_run, fresh=True)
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


def test_a_rollout_without_tokens_is_linked_by_an_id_that_looks_like_markup(visit, small_run):
    page = visit(small_run)
    page.click("[data-filter=lost]")
    page.reload()
    assert page.locator("#task option").all_text_contents() == [f"lost: {MARKUP}"]
    assert page.locator(".canvas").all_text_contents() == ["good", "bad"]
    assert page.text_content(".detail") == "Required: use name y"
    assert page.is_hidden("#player")


def test_each_outcome_has_a_filter(visit, seeds_run):
    page = visit(seeds_run)
    assert page.locator("#filters button:visible").all_inner_texts() == [
        f"{count} rollouts" for count in ("All 36", "Gained 18", "Lost 0", "Both succeed 9", "Both fail 9")
    ]
    page.click("[data-filter='both fail']")
    assert picked(page) == ("policy", 6, 2) and page.text_content(".pin") == '" the end" ending 2 from the end'
    page.click("[data-filter=lost]")
    assert page.is_hidden("#case") and "No rollout of this row matches" in page.text_content("#empty")
    page.select_option("#row", "none")
    assert page.locator("#filters button:visible").all_inner_texts() == [
        f"{count} rollouts" for count in ("All 36", "Succeeds 9", "Fails 27")
    ]


def test_rewards_alone_have_outcomes_of_their_own(visit, tmp_path, row):
    rewards = {"none": [0, 0, -1, 1], "policy": [1, -1, -1, None]}
    rollouts = [row(arm, None, task_id=n, reward=value) for arm in rewards for n, value in enumerate(rewards[arm])]
    page = visit(
        build(tmp_path, [row(arm, None, tasks=4, rewards={"total": {"mean": 0}}) for arm in rewards], rollouts)
    )
    assert page.locator("#task option").all_text_contents() == ["better: 0", "worse: 1", "same: 2", "no value: 3"]


def test_search_finds_ids_prompts_and_outputs(visit, seeds_run):
    page = visit(seeds_run)
    for words, count, first in (
        ("T/10", 3, (10, 1)),
        ("t/1", 9, (1, 0)),
        ("prompt 7.", 3, (7, 0)),
        ('"y 4 2"', 1, (4, 2)),
    ):
        page.fill("#search", "")
        page.locator("#search").press_sequentially(words)
        assert page.locator("#task option").count() == count and picked(page)[1:] == first
    page.fill("#search", "")
    assert picked(page) == ("policy", 4, 2)
    page.fill("#search", MARKUP)
    page.reload()
    assert page.input_value("#search") == MARKUP and MARKUP in page.text_content("#empty")
    assert page.locator("img").count() == 0


def test_the_address_links_to_the_rollout_and_its_step(visit, seeds_run):
    page = visit(seeds_run, fresh=True)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.select_option("#row", "__proto__")
    page.select_option("#task", "both fail: t/11, seed 1")
    page.press("#viewer", "ArrowLeft")
    page.click("#copy")
    page.wait_for_selector("text=The link is copied.")
    assert page.evaluate("navigator.clipboard.readText()") == page.url
    colleague = visit(seeds_run, "#" + page.url.partition("#")[2])
    assert picked(colleague) == ("__proto__", 11, 1) and colleague.text_content("#step-label") == "step 2 of 3"
    assert 0 <= colleague.locator("#viewer").bounding_box()["y"] < 400
    colleague.keyboard.press("ArrowDown")
    assert picked(colleague) == ("__proto__", 11, 2)


def test_back_forward_and_reload_keep_controls_and_panes_together(visit, seeds_run, small_run):
    page = visit(seeds_run)
    opening = picked(page)
    page.select_option("#task", "gained: t/7, seed 1")
    page.select_option("#row", "warm_start")
    assert picked(page) == ("warm_start", 7, 1)
    page.click("nav >> text=Setup")
    page.reload()
    assert picked(page) == ("warm_start", 7, 1)
    page.goto((small_run / "report.html").as_uri())
    for expected in (("warm_start", 7, 1), ("warm_start", 7, 1), ("policy", 7, 1), opening):
        page.go_back()
        assert picked(page) == expected
    page.go_forward()
    assert picked(page) == ("policy", 7, 1)


def test_a_filter_gives_way_when_another_row_has_another_outcome(visit, seeds_run):
    page = visit(seeds_run, "#row=policy&task=t/11&seed=1&outcome=gained")
    page.select_option("#row", "warm_start")
    assert picked(page) == ("warm_start", 11, 1) and page.get_attribute("[data-filter=all]", "aria-pressed") == "true"


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (f"#row={quote(MARKUP)}", f"This report has no row “{MARKUP}”."),
        (f"#row=policy&task={quote(MARKUP)}&outcome=constructor&step=x", f"This row has no task “{MARKUP}”."),
        ("#task=t/1&seed=%E0%A4%A", "This row has no task “t/1” with seed"),
    ],
)
def test_a_link_to_nothing_says_so_and_shows_no_other_rollout(visit, seeds_run, link, message):
    page = visit(seeds_run, link)
    assert page.text_content("#empty").startswith(message)
    assert page.locator(".pane, img").count() == 0
    page.select_option("#row", "none")
    assert picked(page)[0] == "none"


def test_a_rollout_outside_the_sample_is_listed_with_its_line(visit, seeds_run, tmp_path, monkeypatch):
    for name in ("results.json", "rollouts.jsonl"):
        shutil.copy(seeds_run / name, tmp_path)
    monkeypatch.setattr("anchordlm.report.rollouts.SAMPLE_BYTES", 3000)
    page = visit(write_report(tmp_path).parent)
    assert page.locator(".absent").count() == 0 and page.locator("#task option").count() == 36
    page.select_option("#task", index=35)
    page.reload()
    assert "not in this page" in (label := page.input_value("#task"))
    assert "this rollout is not in it" in page.locator(".pane").last.inner_text()
    line = int(page.locator(".absent pre").last.inner_text().split()[2].removesuffix("p"))
    record = json.loads((tmp_path / "rollouts.jsonl").read_text().splitlines()[line - 1])
    assert record["arm"] == "policy" and label.endswith(f": {record['task_id']}, seed {record['seed']}")


def test_a_task_beyond_the_menus_length_is_reached_by_a_link(visit, tmp_path, row):
    rollouts = [row("none", 0, task_id=n, text=f"text {n}") for n in range(2500)]
    page = visit(build(tmp_path, [row("none", 0, tasks=2500)], rollouts), "#task=2499")
    assert (page.input_value("#task"), page.text_content(".canvas")) == ("fails: 2499", "text 2499")
    assert page.text_content("#task option:disabled") == "Search for the other 500."


def test_keys_work_after_a_click_on_any_control(visit, seeds_run):
    page = visit(seeds_run, fresh=True)
    page.clock.install()
    for control in ("[data-filter=gained]", "#next", "#copy", "#step", "#prompt", "#row", "#task"):
        page.goto((seeds_run / "report.html").as_uri())
        page.click(control)
        if control in ("#row", "#task"):
            page.keyboard.press("Escape")
        arm, task, seed = picked(page)
        for key in ("ArrowRight", "ArrowRight", "ArrowLeft"):
            page.keyboard.press(key)
        assert page.text_content("#step-label") == "step 2 of 3", control
        page.keyboard.press(" ")
        page.clock.run_for(5000)
        assert page.text_content("#step-label") == "step 3 of 3" and picked(page) == (arm, task, seed), control
        page.keyboard.press("ArrowDown")
        assert picked(page) == (arm, task, seed + 1), control


def test_a_control_reached_by_tab_keeps_its_own_keys(visit, seeds_run):
    page = visit(seeds_run)
    page.focus("[data-filter='both succeed']")
    page.keyboard.press("Tab")
    page.keyboard.press(" ")
    assert page.get_attribute("[data-filter='both fail']", "aria-pressed") == "true"
    assert page.text_content("#play") == "Play"


def scrolled(page):
    """Return the scroll position, once the page has been still for three frames. Keys scroll smoothly."""
    page.evaluate(STILL)
    return page.evaluate("scrollY")


ARRIVALS = {
    "link": lambda page: page.click("nav >> text=Rollouts"),
    "link twice": lambda page: [page.click("nav >> text=Rollouts") for _ in range(2)],
    "link by keyboard": lambda page: (page.keyboard.press("Tab"), page.press("nav >> text=Rollouts", "Enter")),
    "scrolling": lambda page: page.evaluate("document.getElementById('rollouts').scrollIntoView()"),
    "heading": lambda page: (page.click("nav >> text=Rollouts"), page.click("#rollouts h2")),
    "address": lambda page: [page.goto(url) for url in ("about:blank", f"{page.url}#rollouts")],
}


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_the_legends_keys_work_however_the_reader_comes_to_the_viewer(visit, seeds_run, arrival):
    page = visit(seeds_run)
    ARRIVALS[arrival](page)
    (arm, task, seed), top = picked(page), scrolled(page)
    page.keyboard.press("ArrowLeft")
    assert page.text_content("#step-label") == "step 2 of 3"
    page.keyboard.press("ArrowDown")
    assert picked(page) == (arm, task, seed + 1)
    page.keyboard.press(" ")
    assert page.text_content("#play") == "Pause" and scrolled(page) == top


def test_keys_scroll_the_page_while_the_viewer_is_out_of_sight(visit, seeds_run):
    page = visit(seeds_run)
    page.click("#next")
    before = picked(page)
    page.evaluate("scrollTo(0, 0)")
    page.keyboard.press("ArrowDown")
    page.wait_for_function("() => scrollY > 0")
    assert picked(page) == before


@pytest.mark.parametrize(
    ("links", "section"),
    [(["Results"], "results"), (["Results", "Rollouts"], "viewer"), (["Setup", "AnchorDLM"], "answer")],
)
def test_the_address_names_the_picked_rollout_after_a_link_to_a_section(visit, seeds_run, links, section):
    page = visit(seeds_run)
    page.select_option("#task", "gained: t/7, seed 1")
    for link in links:
        page.click(f"nav >> text={link}")
        page.wait_for_url(lambda url: "task=t%2F7&seed=1" in url)
    assert 0 <= page.locator(f"#{section}").bounding_box()["y"] < 400
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    assert picked(page) == ("policy", 7, 1) and 0 <= page.locator(f"#{section}").bounding_box()["y"] < 400


def test_a_link_to_a_section_stays_plain_until_a_rollout_is_picked(visit, seeds_run):
    page = visit(seeds_run)
    page.click("nav >> text=Results")
    assert scrolled(page) > 0 and page.url.endswith("#results")


@pytest.fixture(scope="module")
def graded_run(tmp_path_factory, row):
    """The real graders judge each kind of task. With no anchor, every answer but one gives 41."""
    function, script = "def f(x):\n    return x + {}", "print(int(input()) + {})"
    examples = [
        (Task("assert", "f: sum of numbers. Use a while loop.", tests="assert f(1) == 2"), function),
        (Task("message", "Add one.", tests="assert f(1) == 2, 'off by some'"), function),
        (Task("cases", "Add one.", cases=Cases.of([[1]], [2], "f")), function),
        (Task("script", "Add one.", cases=Cases.of(["1"], ["2"])), script),
        (Task("maths", "What is 1 + 1?", answer="2"), "The answer is {1}."),
        (Task("error", "Add one while you can.", tests="assert f(1) == 2"), "def f(x):\n    return x + {2}"),
    ]
    tasks, rollouts = [task for task, _ in examples], []
    for arm, blanks in (("none", (40, 41, "undefined_name")), ("policy", (1, 2, 1))):
        texts = [template.format(*blanks) for _, template in examples]
        for task, text, verdict in zip(tasks, texts, verdicts(tasks, texts), strict=True):
            fields = {"task_id": task.task_id, "prompt": task.prompt, "text": text, "detail": verdict.detail}
            rollouts.append(row(arm, 0, status=verdict.status, success=verdict.status == "passed", **fields))
    rows = [row(arm, rate, tasks=len(tasks)) for arm, rate in (("none", 0), ("policy", 1))]
    return build(tmp_path_factory.mktemp("graded"), rows, rollouts)


def test_a_wrong_answer_shows_the_value_that_came_back(visit, graded_run):
    page = visit(graded_run)
    for task in ("assert", "message", "cases", "script", "maths"):
        page.select_option("#task", f"gained: {task}")
        assert re.search(r"got '?41", page.inner_text(".detail")), task


def test_search_finds_every_word_anywhere_in_either_pane(visit, graded_run):
    searches = {
        "NameError": ["error"],
        "undefined_NAME": ["error"],
        "exception": ["error"],
        "sum while": ["assert"],
        "  while   sum ": ["assert"],
        "while": ["assert", "error"],
        '"while loop"': ["assert"],
        '"f(x): return x + undefined_name"': ["error"],
        '"loop while"': [],
        "sum NameError": [],
    }
    page = visit(graded_run)
    for words, found in searches.items():
        page.fill("#search", words)
        assert page.locator("#task option").all_text_contents() == [f"gained: {task}" for task in found], words


def test_a_search_that_matches_only_in_another_row_names_that_row(visit, seeds_run):
    page = visit(seeds_run)
    page.fill("#search", "warm_start")
    assert page.text_content("#empty").endswith("The search matches in other rows: “warm_start”.")
