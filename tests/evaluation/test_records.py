from types import SimpleNamespace

from anchordlm import Decoding, load_env, load_recipe
from anchordlm.causal_lm.baseline import NoReply
from anchordlm.evaluation import records
from anchordlm.evaluation.records import best_trial
from anchordlm.rewards.grader import Grader


def test_a_candidate_with_no_value_on_a_hard_task_does_not_win_by_it():
    search = [
        {"successes": 0, "reward": sum(filter(None, rewards)), "by_task": {"successes": [0, 0], "reward": rewards}}
        for rewards in ([-1, -5], [-2, None])
    ]
    assert best_trial(search) == 0


def test_a_baselines_records_share_their_batchs_seconds(monkeypatch):
    monkeypatch.setattr(records.Meter, "lap", lambda _: 6.0)
    model = SimpleNamespace(
        source={"device": "cpu"}, measured=("seconds",), write=lambda prompts, *_: [NoReply("empty", 0)] * len(prompts)
    )
    tasks = load_env("generated", train=1, validation=1, test=3).test
    made = records.left_to_right_records(model, Grader(load_recipe("quickstart").rewards), Decoding(), 0, tasks)
    assert [record["seconds"] for record in made] == [2.0, 2.0, 2.0]
