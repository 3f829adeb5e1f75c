import shutil

from anchordlm import Decoding, Task, load_backbone, load_policy, load_recipe, train
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.own_answers import own_answers
from anchordlm.training.settings import WarmStart
from anchordlm.training.validation import Validation, best_point


def test_success_decides_then_the_reward_then_the_later_step():
    rows = [(0, 0.5, 0.9), (1, 0.6, 0.7), (2, 0.6, 0.7), (3, 0.6, 0.1)]
    points = [dict(zip(("step", "success_rate", "reward"), row, strict=True)) for row in rows]
    assert best_point(points)["step"] == 2
    assert best_point([point | {"success_rate": None} for point in points])["step"] == 0


def test_a_policy_that_got_worse_is_not_handed_over(debug_recipe, finished_run, tmp_path, monkeypatch, jsonl):
    run = shutil.copytree(finished_run, tmp_path / "run")
    for folder in ("policy", "checkpoints"):
        shutil.rmtree(run / folder)
    for file in ("results.json", "validation.jsonl"):
        (run / file).unlink()
    measure = Validation._measure
    monkeypatch.setattr(
        Validation, "_measure", lambda self, step: measure(self, step) | {"success_rate": 1 / (1 + step)}
    )
    results = train(load_recipe(debug_recipe), run)
    assert "added nothing" in results["validation"]["conclusion"]
    start, kept, last = (run / name for name in ("warm_start", "policy", "checkpoints/grpo/checkpoint-12"))
    weights = [(folder / "model.safetensors").read_bytes() for folder in (start, kept, last)]
    assert weights[0] == weights[1] != weights[2]
    policy = load_policy(last)
    assert len(policy.propose(load_backbone(run / "backbone"), ["f: sum"])) == 1
    assert [row["step"] for row in jsonl(run / "validation.jsonl")] == [0, 12]


def test_own_answers_succeed_and_a_solved_task_is_not_sampled_again(backbone, tmp_path):
    asked = []

    def verifier(task, text):
        asked.append(task.task_id)
        return task.task_id == "easy" or (task.task_id == "third" and asked.count("third") == 3)

    tasks = [Task(name, name, verifier=verifier) for name in ("easy", "third", "never")]
    engine = RolloutEngine(backbone, Decoding(length=12, steps=2, suppress_end="ban"), Grader(["success"]))
    answers = own_answers(engine, WarmStart(draft_samples=5, draft_temperature=5.0), tasks, 0, tmp_path / "a.jsonl")
    assert [(len(answers[task.task_id]), asked.count(task.task_id)) for task in tasks] == [(1, 1), (1, 3), (0, 5)]
    assert answers["easy"] == [engine.denoise(tasks[:1], [[]], 0)[0].text]
