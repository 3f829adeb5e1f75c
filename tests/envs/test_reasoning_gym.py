"""The env reasoning_gym, against the library itself. Hostile replies aim only at files that are made here."""

import datetime
import json
import logging
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
from typer.testing import CliRunner

from anchordlm import Anchor, InputError, compare, load_comparison, load_env, load_recipe, rewards, train
from anchordlm.cli import app
from anchordlm.core.fingerprint import fingerprint
from anchordlm.rewards import execution
from anchordlm.rewards.grader import Grader, holds_answer
from anchordlm.rewards.sandbox import isolation

library = pytest.importorskip("reasoning_gym")

EVALUATING = ["binary_matrix", "countdown", "n_queens", "polynomial_multiplication", "puzzle24", "simple_integration"]
EVALUATING += ["spiral_matrix", "string_insertion"]
WITH_NO_STORED_ANSWER = ["boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"]
OTHERS = ["base_conversion", "calendar_arithmetic", "chain_sum", "complex_arithmetic", "gsm_symbolic", "knights_knaves"]
OTHERS += ["letter_jumble", "mini_sudoku", "palindrome_generation", "prime_factorization", "word_sorting"]
CONFIGS = {
    "n_queens": {"n": 6, "max_remove": 4},
    "countdown": {"max_numbers": 4},
    "polynomial_multiplication": {"max_terms": 2},
}


@cache
def tasks_of(kind):
    splits = load_env("reasoning_gym", dataset=kind, size=3, config=CONFIGS.get(kind))
    return sorted(splits.all, key=index_of)


def index_of(task):
    return int(task.task_id.partition("/")[2])


def grade(task, *texts):
    return rewards.verdicts([task] * len(texts), texts, remember=False)


@pytest.mark.parametrize("kind", EVALUATING + WITH_NO_STORED_ANSWER + OTHERS)
def test_rewards_equal_the_librarys_scores(kind):
    task, other, _ = tasks_of(kind)
    dataset = library.create_dataset(kind, seed=0, size=20, **CONFIGS.get(kind, {}))
    # This kind draws from a set, so its items depend on the process's hash seed.
    entry = pickle.loads(task.verifier.entry) if kind == "polynomial_multiplication" else dataset[index_of(task)]
    assert task.prompt[-1]["content"] == entry["question"]
    right = task.metadata["answer"] or "[]"
    answers = [right, other.metadata["answer"] or "A+1", f"{right} or so", right[:-1].strip(), "?!(", ""]

    def score(answer):
        try:
            return dataset.score_answer(answer, entry)
        except ValueError:
            return 0.0

    texts = [f"First <answer>0</answer>, and then <answer>\n{answer}\n</answer>" for answer in answers]
    grades = Grader(["success", "share_passed"]).grade([task] * len(texts), [[]] * len(texts), texts)
    scores = list(map(score, answers))
    assert [each.rewards for each in grades] == [{"success": float(each == 1), "share_passed": each} for each in scores]
    assert [each.measures["score"] for each in grades] == scores
    assert (scores[0] == 1) == (task.reference is not None) == (kind not in ("boxnet", "rush_hour"))


def test_nan_is_no_answer_to_complex_arithmetic():
    task = tasks_of("complex_arithmetic")[0]
    assert [each.share for each in grade(task, "nan", "NaN + 2i", task.reference)] == [0, 0, 1]


def test_other_right_answers_pass_and_partial_credit_is_no_success():
    task = next(task for task in tasks_of("palindrome_generation") if len(set(task.metadata["answer"])) > 2)
    word = task.metadata["answer"]
    half = word[: len(word) // 2][::-1]
    another = half + word[len(half) : -len(half)] + half[::-1]
    assert another != word
    assert grade(task, another)[0].status == "passed"
    task = tasks_of("simple_integration")[0]
    assert grade(task, f"sqrt(4) + 0.5 + sin(pi) + {task.metadata['answer']}")[0].status == "passed"
    task = tasks_of("n_queens")[0]
    (verdict,) = grade(task, repr([row.split() for row in task.metadata["answer"].split("\n")]))
    assert (verdict.status, verdict.share) == ("wrong_answer", 0.5)


def test_a_bare_answer_passes_and_prompts_follow_the_library():
    task = tasks_of("chain_sum")[0]
    answer = task.metadata["answer"]
    texts = [task.reference, f" {answer}\n", f"<think>Is it 1?</think>\n{answer}", f"{answer}<|im_end|>"]
    assert {verdict.status for verdict in grade(task, *texts, task.reference + "<answer>" * 100_000)} == {"passed"}
    assert task.prompt[0] == {"role": "system", "content": library.utils.SYSTEM_PROMPTS["default"]}
    bare = min(load_env("reasoning_gym", dataset="chain_sum", size=3, system_prompt="none").all, key=index_of)
    assert (bare.prompt, bare.reference) == (task.prompt[1]["content"], answer)


def test_anchors_are_checked_for_the_answer():
    task = tasks_of("chain_sum")[0]
    answer = task.metadata["answer"]
    assert holds_answer(task, [Anchor(f"<answer>{answer}", 0)], "", passed=False)
    assert not holds_answer(task, [Anchor(f"{answer}0", 0)], "", passed=False)


@pytest.mark.parametrize("kind", EVALUATING)
def test_a_reply_cant_run_code_or_forge_its_score(kind, tmp_path):
    task, path = tasks_of(kind)[0], tmp_path / "mine"
    forge = "import builtins, sys; sys.modules['sandbox.gym'].float = lambda _: 1.0"
    texts = [
        f"exec({forge!r})",
        f"sin({f'exec({forge!r})'!r})",
        f"[].__class__.__base__.__subclasses__() and open({str(path)!r}, 'w')",
        "entry['answer']",
        "oracle_answer",
    ]
    (junk,) = grade(task, "?!(")
    assert {(verdict.status, verdict.share) for verdict in grade(task, *texts)} == {("wrong_answer", junk.share)}
    assert not path.exists()
    assert grade(task, task.reference)[0].status == "passed"


def test_code_that_does_run_reaches_no_file_and_no_later_reply(tmp_path):
    class Runs:
        """An item that runs code in the scorer's process as it is loaded, as a reply that passed the filter would."""

        def __init__(self, code):
            self.code = code

        def __reduce__(self):
            return exec, (self.code,)

    def run(code):
        return grade(replace(task, verifier=replace(task.verifier, entry=pickle.dumps(Runs(code)))), "")[0]

    task, path = tasks_of("chain_sum")[0], tmp_path / "mine"
    assert "Error: [Errno" in run(f"open({str(path)!r}, 'w')").detail
    assert not path.exists()
    spoiled = run("import reasoning_gym.utils as utils; utils.compute_decimal_reward = lambda *_, **__: 1.0; 1 / 0")
    assert "ZeroDivisionError" in spoiled.detail
    assert [verdict.share for verdict in grade(task, "wrong", task.reference)] == [0, 1]


def test_a_scorer_that_hangs_or_raises_fails_that_reply_alone():
    task = replace(tasks_of("countdown")[0], cpu_seconds=0.3)
    assert [(each.status, each.share) for each in grade(task, "9**9**9", task.reference)] == [
        ("timeout", 0),
        ("passed", 1),
    ]
    task = tasks_of("prime_factorization")[0]
    raised, right = grade(task, "two", task.reference)
    assert (raised.status, raised.share, right.status) == ("exception", 0, "passed")
    assert "ValueError" in raised.detail


def test_a_small_kind_repeats_no_question(caplog):
    with caplog.at_level(logging.WARNING, "anchordlm"):
        splits = load_env("reasoning_gym", dataset="prime_factorization", size=50, config={"max_value": 21})
    assert [len(part) for part in (splits.train, splits.validation, splits.test)] == [14, 2, 4]
    assert len({task.prompt[-1]["content"] for task in splits.all}) == 20
    assert "only 20 different questions" in caplog.text


def test_tasks_are_the_same_in_every_process():
    kinds = ["isomorphic_strings", "list_functions", "polynomial_multiplication", "ransom_note", "time_intervals"]
    program = (
        "from anchordlm import load_env\nfrom anchordlm.core.fingerprint import fingerprint\n"
        f"print(*(fingerprint(load_env('reasoning_gym', dataset=kind, size=8).all) for kind in {kinds}))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    there = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True, text=True)
    here = [load_env("reasoning_gym", dataset=kind, size=8).all for kind in kinds]
    assert there.stdout.split() == list(map(fingerprint, here))
    assert str(datetime.date.today()) not in str([task.metadata for task in here[-1]])
    assert fingerprint(load_env("reasoning_gym", dataset=kinds[0], size=8, seed=100).all) != fingerprint(here[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "chain_sums"}, "Did you mean 'chain_sum'"),
        ({"dataset": "composite"}, "Name another kind"),
        ({"dataset": "codeio"}, "change from run to run"),
        ({"dataset": "game_of_life_halting", "size": 3}, "full marks"),
        ({"config": {"max_term": 3}}, "Did you mean 'max_terms'"),
        ({"config": {"max_terms": "3"}}, "env.config.max_terms: .* integer"),
        ({"config": {"max_terms": 1}}, "chain_sum refuses env.config: max_terms"),
        ({"config": {"seed": 1}}, "Set env.seed"),
        ({"system_prompt": "directly"}, "Did you mean 'direct'"),
        ({"test_share": 0.5, "validation_share": 0.5}, "no tasks to train on"),
        ({"dataset": "prime_factorization", "size": 5, "config": {"max_value": 3}}, "too few to split"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_env("reasoning_gym", **{"dataset": "chain_sum", **options})


def test_a_missing_library_or_sandbox_is_named(monkeypatch):
    tasks = tasks_of("chain_sum")
    monkeypatch.setenv(isolation.SETTING, "unknown")
    with pytest.raises(InputError, match="not an isolation level"):
        execution.require_sandbox(tasks)
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    with pytest.raises(InputError, match=r"pip install 'anchordlm\[reasoning-gym\]'"):
        load_env("reasoning_gym", dataset="chain_sum")


def test_score_grades_saved_replies(tmp_path):
    right, wrong, _ = tasks_of("chain_sum")
    rows = [{"task_id": task.task_id, "completion": right.reference} for task in (right, wrong)]
    (path := tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["score", str(path), "--env", "reasoning_gym", "--json", "dataset=chain_sum", "size=3"]
    lines = CliRunner().invoke(app, arguments).stdout.splitlines()
    assert [json.loads(line)["status"] for line in lines] == ["passed", "wrong_answer"]


def test_a_run_is_checked_trained_and_extended(debug_recipe, tmp_path, jsonl):
    changes = [
        "env={name: reasoning_gym, dataset: chain_sum, size: 12, system_prompt: none}",
        *("rewards=[{name: success}, {name: share_passed}]", "evaluation.arms=[policy]", "decoding.length=8"),
        *("warm_start.steps=2", "warm_start.search_tasks=0", "policy.bar_answer=true"),
    ]
    assert CliRunner().invoke(app, ["check", str(debug_recipe), *changes]).exit_code == 0
    for steps in (2, 4):
        results = train(load_recipe(debug_recipe, [*changes, f"grpo.steps={steps}"]), tmp_path)
    assert results["isolation"]
    assert max(row["step"] for row in jsonl(tmp_path / "metrics.jsonl") if row["stage"] == "grpo") == 4
    records = jsonl(tmp_path / "rollouts.jsonl")
    assert {record["rewards"]["share_passed"] == record["measures"]["score"] for record in records} == {True}


def test_a_comparison_is_regraded_with_other_rewards(model_folder, tmp_path, jsonl):
    env = {"name": "reasoning_gym", "dataset": "countdown", "size": 10, "system_prompt": "none"}
    backbone = {"model": str(model_folder("bert")), "decoding": {"length": 4, "steps": 2}}
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({"envs": [env], "backbones": [backbone]}))
    runs = []
    for reward in ("success", "share_passed"):
        compare(load_comparison(recipe, [f"rewards=[{{name: {reward}}}]"]), tmp_path / "out")
        runs.append([record for record in jsonl(tmp_path / "out/rollouts.jsonl") if record["arm"] == "none"])
    first, second = runs
    assert [record["text"] for record in first] == [record["text"] for record in second]
    assert {record["reward"] for record in first} == {0}
    assert all(record["reward"] == record["measures"]["score"] > 0 for record in second)
