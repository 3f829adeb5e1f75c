"""Run folders for the report: made up, as its benchmark's are, or stored by an earlier release."""

import json
import runpy
import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from anchordlm.evaluation.results import Results
from anchordlm.evaluation.results_builder import ResultsBuilder
from anchordlm.report.page import write_report
from anchordlm.report.view import ResultsView
from anchordlm.utils.storage import write_lines, write_versioned

ROOT = Path(__file__).parents[2]
HOSTILE = ["</script><b>x", "=1+1", "$x_1$ & 50%", "_a|b", "\ud800\x00\x1b漢", "<img src=x onerror=alert(1)>"]


@pytest.fixture(scope="session")
def made_up():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/benchmarks/made_up_run.py")))


@pytest.fixture(scope="session")
def hostile_run(made_up, tmp_path_factory):
    """Has every section, and its names and outputs look like markup."""
    folder = made_up.make_folder(
        tmp_path_factory.mktemp("hostile"),
        tasks=30,
        seeds=2,
        length=24,
        backbones=HOSTILE[:3],
        policies=HOSTILE[3:5],
        sweeps=[{"temperature": 1.0}, {"order": HOSTILE[2]}],
        words=HOSTILE,
    )
    results = json.loads((folder / "results.json").read_text())
    results["failures"] = [{"backbone": "gone", "error": HOSTILE[5]}]
    results["rounds"] = [{"round": 0, "after": "start", "none": 0.2}, {"round": 1, "after": "policy", "policy": 0.4}]
    results["rows"][0] |= {"published": {"rate": 0.5, "source": HOSTILE[5]}, "prompt_template": HOSTILE[0]}
    (folder / "results.json").write_text(json.dumps(results))
    (folder / "rounds/1").mkdir(parents=True)
    shutil.copy(folder / "metrics.jsonl", folder / "rounds/1")
    write_report(folder)
    return folder


@pytest.fixture
def stored_run(tmp_path):
    for name in ("results.json", "rollouts.jsonl"):
        shutil.copy(ROOT / "tests/stored/v1" / name, tmp_path)
    return tmp_path


def make_row(arm, rate, **more):
    return {"backbone": "b", "arm": arm, "tasks": 100, "success_rate": rate, **more}


@pytest.fixture(scope="session")
def row():
    return make_row


@pytest.fixture(scope="session")
def view_of():
    """Makes a view from the fields of a results.json."""
    return lambda **fields: ResultsView.of(Results.from_dict(fields))


@pytest.fixture(scope="session")
def seeds_run(tmp_path_factory):
    """Three training seeds of 12 tasks, with an arm of the user's and anchors that count from the end."""
    folder, seeds = tmp_path_factory.mktemp("seeds"), [0, 1, 2]
    solved = {"none": [3, 3, 3], "warm_start": [6, 7, 5], "policy": [9, 12, 6], "__proto__": [1, 2, 3]}
    steered = {"anchors": [{"text": " the end", "position": -2}], "set_at": [1, 0, 0, 2]}
    rollouts = [
        make_row(arm, 0, seed=seed, task_id=f"t/{task}", prompt=f"Prompt {task}.", success=task < solved[arm][seed])
        | {"tokens": [f"{arm} {task} {seed}", " the", " end", "."], "length": 4, "set_at": [1, 2, 3, 2]}
        | (steered if arm != "none" else {})
        for seed in seeds
        for arm in solved
        for task in range(12)
    ]
    rows = [
        make_row(arm, sum(counts) / 36, tasks=12, seeds=3, p_value=1.8e-132, success_interval=[0.05, 0.95])
        | {"by_seed": {seed: count / 12 for seed, count in zip(seeds, counts, strict=True)}}
        | {"seed_sd": statistics.stdev(counts) / 12}
        for arm, counts in solved.items()
    ]
    rows[1]["against_policy"] = {"p_adjusted": 0.01}
    rows[3]["description"] = "every answer ends alike"
    results = {"rows": rows, "seeds": seeds, "training_seeds": seeds, "split": "test", "trained_with_rewards": ["old"]}
    write_versioned(folder / "results.json", "results", results | {"date": "2026-12-30", "version": "9.9"})
    write_lines(folder / "rollouts.jsonl", rollouts)
    recipe = {"env": {"name": "gsm8k"}, "policy": {"model": "org/tiny"}, "grpo": {"steps": 40, "learning_rate": 0.001}}
    recipe["rewards"] = [{"name": "judge.py:score", "options": {"api_key": "hunter2", "max_tokens": 7}}]
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    for seed in seeds:
        run = folder / f"seed-{seed}"
        write_lines(
            run / "metrics.jsonl", [{"stage": "grpo", "step": n, "reward": seed / 9 + n / 99} for n in (30, 40)]
        )
        write_lines(run / "validation.jsonl", [{"step": n, "success_rate": 0.4 + seed / 9 + n / 200} for n in (0, 40)])
        write_versioned(run / "results.json", "results", {"validation": {"conclusion": f"It rose by {seed}."}})
        write_versioned(run / "policy/anchordlm.json", "policy", {"base_model": "org/tiny", "base_revision": "abc123"})
    write_report(folder)
    return folder


@pytest.fixture(scope="session")
def sweep_results():
    """Two backbones, with no anchor and with a policy, at the recipe's setting and at two others."""
    settings = {"": ({}, 0), "steps=16": ({"steps": 16}, 0.3), "order=random": ({"order": "random"}, -0.05)}
    rows = [
        make_row(arm, rate + gain + change, backbone=backbone, setting=setting, sweep=sweep, p_value=p, p_adjusted=p)
        | {"policy": "p" if arm == "policy" else None, "decoding": {"steps": 4, "order": "confidence"} | sweep}
        for backbone, rate, policy_gain in (("b", 0.1, 0.5), ("c", 0.2, 0.2))
        for setting, (sweep, change) in settings.items()
        for arm, gain, p in (("none", 0, 0.01), ("policy", policy_gain, 0.02))
    ]
    pair = {"first": "b", "second": "c", "only_first": 1, "only_second": 6}
    pairs = [pair | {"p_adjusted": 0.5}, pair | {"arm": "policy", "policy": "p", "p_adjusted": 0.03}]
    return {"rows": rows, "pairs": pairs}


@pytest.fixture(scope="session")
def sweep_run(sweep_results, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    write_versioned(folder / "results.json", "results", sweep_results)
    write_report(folder)
    return folder


@pytest.fixture(scope="session")
def wide_run(tmp_path_factory):
    """Its tables are too wide and too long for a page, and no two of its rewards' means are alike."""
    folder = tmp_path_factory.mktemp("wide")
    rows = [
        make_row(arm, 0.005 + 0.875 * (arm == "policy"), success_interval=[0.964, 1], p_value=1.8e-132, seconds=1e-5)
        | {"backbone": f"{'WM_' * 9}{n}", "env": f"a_long_name_of_an_env_{n % 2}", "revision": "8949b909ec" * 4}
        | {"policy": f"policy_trained_on_{n}" if arm == "policy" else None, "model": "/a/long/path" * 9}
        | {"gained": [f"{'task-' * 20}{n}"] * 4, "lost": [], "statuses": {f"cause_{k}": 1 for k in range(14)}}
        | {
            "rewards": {
                f"reward_number_{k}": {"mean": -(100 * n + 10 * k + place + 0.125), "interval": [-9999, 9999]}
                | {"p_adjusted": 3.3e-200}
                for k in range(7)
            }
        }
        for n in range(16)
        for place, arm in enumerate(("none", "policy"))
    ]
    write_versioned(folder / "results.json", "results", {"rows": rows})
    write_report(folder)
    return folder


def make_cell(arm, solved, backbone="b", steps=None, own_steps=5, tasks=60, seeds=1, anchor_share=0.0, **names):
    """A row's names and its rollouts, in which the first `solved` tasks succeed. `steps` is a swept value."""
    origin = {
        "backbone": backbone,
        "env": "e",
        "setting": f"steps={steps}" if steps else "",
        "arm": arm,
        "policy": None,
    }
    origin |= {"sweep": {"steps": steps} if steps else {}, "decoding": {"steps": steps or own_steps}}
    origin |= {"kind": "diffusion", **names}
    records = [
        origin
        | {"task_id": f"t/{task}", "problem": f"t/{task}", "seed": seed, "prompt": "Write.", "text": "x"}
        | {"status": "passed" if task < solved else "wrong_answer", "passed": task < solved, "success": task < solved}
        | {"rewards": {"success": float(task < solved)}, "reward": float(task < solved), "anchor_share": anchor_share}
        | {"constraints": [], "constraints_met": True, "valid_syntax": True, "anchors": [], "invalid": None}
        | {"peak_memory": None}
        for seed in range(seeds)
        for task in range(tasks)
    ]
    return origin, records


@pytest.fixture(scope="session")
def cell():
    return make_cell


@pytest.fixture(scope="session")
def results_of():
    """Computes the results of some cells, as an evaluation does."""

    def build(cells, **facts):
        builder = ResultsBuilder(facts)
        for origin, records in cells:
            builder.add(origin, records)
        return builder.finish()

    return build


@pytest.fixture(scope="session")
def evaluate(results_of, tmp_path_factory):
    """Makes a folder with the results and the rollouts of some cells, and no report yet."""

    def make_folder(cells, **facts):
        folder = tmp_path_factory.mktemp("evaluated")
        results_of(cells, **facts).save(folder)
        write_lines(folder / "rollouts.jsonl", [record for _, records in cells for record in records])
        return folder

    return make_folder


@pytest.fixture(scope="session")
def unjudged_run(evaluate):
    """Tasks with no verdict. The judge gives 4 of the policy's 12 texts no value, and some texts no further key."""
    cells = [make_cell(arm, 0, tasks=12) for arm in ("none", "policy")]
    for lift, (_, records) in enumerate(cells):
        for task, record in enumerate(records):
            value = None if lift and task >= 8 else task / 20 + lift / 4
            rewards = {"judge": value, "judge/style": value} if task > 1 else {"judge": value}
            record |= dict.fromkeys(("status", "passed", "success")) | {"reward": value, "rewards": rewards}
    return evaluate(cells)


@pytest.fixture(scope="module")
def browser(made_up):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with made_up.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def shared_page(browser):
    """A new page takes a new process, which is slower than most of these tests."""
    return browser.new_page(offline=True)


@pytest.fixture
def visit(browser, shared_page):
    """Opens a folder's report, and fails the test on any error, dialog or request for another file.

    A test's first visit reuses the shared page. Pass `fresh` to change something that outlasts a visit, like the clock.
    """
    pages, faults = [], []
    listeners = dict.fromkeys(("console", "pageerror", "dialog"), lambda fault: faults.append(fault))
    listeners["request"] = lambda request: request.url.endswith("/report.html") or faults.append(request.url)

    def open_report(folder, link="", width=1366, color_scheme="light", fresh=False):
        if not (folder / "report.html").exists():
            write_report(folder)
        pages.append(page := browser.new_page(offline=True) if fresh or shared_page in pages else shared_page)
        page.goto("about:blank")
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media="null", color_scheme=color_scheme)
        for event, listener in listeners.items():
            page.on(event, listener)
        page.goto((folder / "report.html").as_uri() + link)
        return page

    yield open_report
    for page in pages:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        if page is not shared_page:
            page.close()
    assert not faults
