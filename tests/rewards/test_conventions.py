"""Rewards as TRL and verl write them."""

import asyncio
import json
import math
import random
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl import rewards as trl_rewards

from anchordlm import AnchorReward, Decoding, InputError, Policy, Task, anchor_dataset, load_env, load_recipe, train
from anchordlm.rewards.grader import Grader

ROWS = [
    {"prompt": [{"role": "user", "content": f"What is {n} + 4?"}], "solution": gold, "Hard Level": n % 2}
    for n, gold in enumerate(["4", "5", r"$\frac{12}{2}$", "", "8", "9"])
]
REPLIES = [
    r"<think>0 + 4</think>\boxed{4}",
    r"\boxed{5}",
    r"<think>\boxed{7}</think> It is \boxed{6}",
    r"<think>so</think>\boxed{7}",
    r"<think>\boxed{8}</think>\boxed{9}",
    "",
]
BUILT_IN = {
    "accuracy_reward": {},
    "reasoning_accuracy_reward": {},
    "think_format_reward": {},
    "get_cosine_scaled_reward": {"max_len": 12},
    "get_repetition_penalty_reward": {"ngram_size": 2},
    "get_soft_overlong_punishment": {"max_completion_len": 10, "soft_punish_cache": 6},
}


def load(tmp_path, rows, env="text", **options):
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    splits = load_env(env, data=str(tmp_path / "tasks.jsonl"), **options)
    return sorted(splits.all, key=lambda task: int(task.task_id))


def grade(rewards, tasks, texts, token_ids=None):
    return Grader(rewards).grade(tasks, [[]] * len(tasks), texts, token_ids)


@pytest.fixture
def policy(model_folder, backbone):
    return Policy.from_model(model_folder("llama"), backbone, Decoding(length=6, steps=2), max_tokens=2)


def trainer_of(policy, rewards, dataset, folder, **settings):
    config = GRPOConfig(output_dir=folder, use_cpu=True, bf16=False, save_strategy="no", report_to=[], **settings)
    return GRPOTrainer(policy.model, rewards, config, dataset, processing_class=policy.tokenizer)


def test_trls_own_rewards_have_the_values_that_its_trainer_gives_them(policy, tmp_path):
    rng = random.Random(0)
    ids = [rng.choices(range(3), k=rng.randrange(1, 14)) for _ in ROWS]
    functions = [getattr(trl_rewards, name) for name in BUILT_IN]
    built = [each(**options) if options else each for each, options in zip(functions, BUILT_IN.values(), strict=True)]
    trainer = trainer_of(policy, built, Dataset.from_dict({"prompt": ["unused"]}), tmp_path)
    completions = [[{"role": "assistant", "content": reply}] for reply in REPLIES]
    theirs = trainer._calculate_rewards(ROWS, [row["prompt"] for row in ROWS], completions, ids)
    assert theirs.isnan().any() and all(column.nan_to_num(0).std() > 0 for column in theirs.T)

    weights = [1.0, 2.0, 0.5, 1.0, 3.0, -1.0]
    named = [
        {"name": f"trl.rewards:{name}", "options": options, "weight": weight}
        for (name, options), weight in zip(BUILT_IN.items(), weights, strict=True)
    ]
    given = [{"name": function, "weight": weight} for function, weight in zip(built, weights, strict=True)]
    for rewards in (named, given):
        grades = grade(rewards, load(tmp_path, ROWS), REPLIES, ids)
        ours = [[math.nan if value is None else value for value in each.rewards.values()] for each in grades]
        torch.testing.assert_close(torch.tensor(ours), theirs, equal_nan=True)
        totals = (theirs * torch.tensor(weights)).nansum(1)
        assert [each.reward for each in grades] == pytest.approx(totals.tolist(), abs=1e-6)
        assert grades[0].extras["solution"] == "4"


def test_a_trl_reward_gets_the_files_columns_under_their_own_names(tmp_path):
    rows = [{"Question": "a?", "Answer": 4, "Hard Level": [1]}, {"Question": "b?", "Answer": 5, "note": "x"}]
    tasks, seen = load(tmp_path, rows, "math", fields={"prompt": "Question"}), []

    def spy(prompts, completions, Answer, note, **kwargs):
        seen.append((prompts, completions, Answer, note, kwargs["Question"], list(kwargs["Hard Level"][0])))
        kwargs["Hard Level"][0].clear()
        return [0.0] * len(completions)

    for _ in range(2):
        grade([spy], tasks[:1], ["4"])
    assert seen == [(["a?"], ["4"], [4], [None], ["a?"], [1])] * 2


def test_completions_are_messages_for_a_chat_or_where_the_function_declares_them():
    def untyped(completions):
        return [float(isinstance(completion, list)) for completion in completions]

    tasks = [Task("a", ROWS[0]["prompt"], language="text"), Task("b", "What is 0 + 4?", language="text")]
    grades = grade([untyped, trl_rewards.think_format_reward], tasks, [REPLIES[0]] * 2)
    assert [list(each.rewards.values()) for each in grades] == [[1, 1], [0, 1]]


def test_a_trl_reward_that_abstains_adds_nothing_unless_all_do():
    def first(completions, **kwargs):
        return [1.0, None, math.nan]

    def second(completions, **kwargs):
        return [2.0, 2.0, None]

    tasks = [Task(name, "p", language="text") for name in "abc"]
    assert [each.reward for each in grade([first, second], tasks, ["x"] * 3)] == [3, 2, None]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert data_source == "mine"
    right = solution_str == ground_truth
    return {"score": right + bonus, "acc": right, "index": extra_info["index"], "pred": solution_str, "odd": math.nan}


def compute_scores(data_sources, solution_strs, ground_truths, extra_infos, bonus):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [compute_score(*row, bonus) for row in rows]


async def compute_score_later(solution_str, **kwargs):
    await asyncio.sleep(0)
    return compute_score(solution_str=solution_str, **kwargs)


@pytest.mark.parametrize("function", [compute_score, compute_scores, compute_score_later])
@pytest.mark.parametrize(("env", "name"), [("math", "tasks.parquet"), ("text", "tasks.parquet"), ("math", "tasks.csv")])
def test_a_verl_reward_is_called_as_verl_calls_it(function, env, name, tmp_path):
    rows = [
        {
            "data_source": "mine",
            "prompt": row["prompt"],
            "reward_model": {"style": "rule", "ground_truth": str(index + 4)},
            "extra_info": {"index": index},
        }
        for index, row in enumerate(ROWS[:2])
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "tasks.parquet")
    table.to_pandas().assign(prompt=[json.dumps(row["prompt"]) for row in rows]).to_csv(tmp_path / "tasks.csv")
    tasks = sorted(load_env(env, data=str(tmp_path / name)).all, key=lambda task: task.task_id)
    right, wrong = grade([{"name": function, "label": "r", "options": {"bonus": 10}}], tasks, ["4", "4"])
    assert (right.reward, right.rewards) == (11, {"r": 11, "r/acc": 1, "r/index": 0})
    assert (wrong.reward, wrong.rewards) == (10, {"r": 10, "r/acc": 0, "r/index": 1})
    assert right.extras == {"r/pred": "4", "r/odd": None}


def test_a_verl_reward_finds_the_answer_of_a_task_in_another_layout():
    def score(solution_str, ground_truth):
        return solution_str == ground_truth

    tasks = [Task("a", "p", answer="4"), Task("b", "p", answer="5")]
    assert [each.reward for each in grade([score], tasks, ["4", "4"])] == [1, 0]


def test_async_rewards_all_run_at_once_even_inside_a_running_loop():
    meeting = asyncio.Barrier(4)

    async def ours(task, anchors, text):
        await asyncio.wait_for(meeting.wait(), 60)
        return len(text)

    class Judge:
        async def __call__(self, completions, **kwargs):
            await asyncio.wait_for(meeting.wait(), 60)
            return [0.5] * len(completions)

    async def notebook_cell():
        return grade([ours, Judge], [Task(name, "p", language="text") for name in "abc"], ["", "a", "ab"])

    assert [each.reward for each in asyncio.run(notebook_cell())] == [0.5, 1.5, 2.5]


async def fails_later(completions, task_id):
    return [1 / int(name) for name in task_id]


def logged(function):
    """A decorator as scripts often have it, with no functools.wraps."""

    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "reward",
    [
        lambda data_source, solution_str, ground_truth, extra_info=None: solution_str == ground_truth,
        lambda completions, answer, **kwargs: [text == gold for text, gold in zip(completions, answer, strict=True)],
        lambda tasks, anchors, texts: [text == task.answer for task, text in zip(tasks, texts, strict=True)],
    ],
)
def test_a_decorated_reward_keeps_its_convention(reward):
    grades = grade([logged(logged(reward))], [Task("t", "p", answer="4")] * 2, ["4", "5"])
    assert [each.reward for each in grades] == [1, 0]


def test_a_reward_may_ask_outside_training_whether_its_process_is_the_first():
    def prints(completions, trainer_state):
        return [trainer_state.is_world_process_zero + trainer_state.is_local_process_zero]

    assert grade([prints], [Task("t", "p", language="text")], ["abc"])[0].reward == 2


async def exits(solution_str):
    raise SystemExit(3)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda prompt, completion, answer: 0, r"must take \(task, anchors, text\).*TRL's.*verl's"),
        (lambda response, gold: 0, "TRL's.*verl's"),
        (lambda a, b, c: 0, "TRL's.*verl's"),
        (lambda: 0, "TRL's.*verl's"),
        ({"name": lambda reward_inputs, weight: 0, "options": {"weight": 1}}, "TRL's.*verl's"),
        (logged(lambda prompt, completion, answer: 0), "TRL's.*verl's"),
        (lambda completions, answr: 0, "takes 'answr', which is neither an option nor a column.*Did you mean 'answer'"),
        (lambda solution_str, gold: 0, "takes 'gold', but verl passes data_source"),
        (lambda solution_str: {"acc": 1}, "a dict with one as its 'score'"),
        (lambda solution_str: math.nan, "Return a finite number"),
        (lambda completions: 1.0, "a value for each"),
        (lambda completion_ids, **kwargs: [0, 0], "these texts have no token ids"),
        ({"name": trl_rewards.get_cosine_scaled_reward}, "missing a required argument: 'max_len'"),
        ({"name": compute_score, "options": {"bonsu": 1}}, "Did you mean 'bonus'"),
        (fails_later, r"raised ZeroDivisionError.*\(task 0,"),
        (exits, r"called exit\(3\)"),
    ],
)
def test_a_reward_that_does_not_fit_is_refused_with_the_fix(reward, message):
    with pytest.raises(InputError, match=message):
        grade([reward], [Task("1", "p", answer="4"), Task("0", "p", answer="4")], ["4", "5"])


@pytest.mark.parametrize(
    "reward",
    [
        lambda t, a, x: len(x),
        lambda _, __, reply: len(reply),
        lambda task, spans, text: len(text),
        lambda *args, **kwargs: len(args[2]),
        lambda tasks, anchors, completions: list(map(len, completions)),
        lambda tasks, _anchors, completions: list(map(len, completions)),
        lambda **kwargs: list(map(len, kwargs["completions"])),
    ],
)
def test_our_own_arguments_may_have_other_names(reward):
    assert grade([reward], [Task("t", "p", language="text")], ["abc"])[0].reward == 3


def test_in_a_trl_script_a_reward_sees_the_backbones_text_and_the_data_sets_columns(policy, backbone, tmp_path):
    calls = []

    def mine(prompts, completions, completion_ids, solution, added, trainer_state, log_metric, log_extra, **kwargs):
        for prompt, (completion,), ids, gold, number in zip(
            prompts, completions, completion_ids, solution, added, strict=True
        ):
            assert (prompt, gold) == (ROWS[number]["prompt"], ROWS[number]["solution"])
            assert completion == {"role": "assistant", "content": backbone.codec.decode(ids)}
        calls.append((trainer_state.global_step, trainer_state.max_steps))
        log_metric("mine/seven", 7)
        log_extra("gold", solution)
        return [{"score": 1, "half": 0.5}] * len(completions)

    rows = Dataset.from_list(ROWS)
    dataset = anchor_dataset(backbone, policy, rows).add_column("added", list(range(len(ROWS))))
    settings = {"max_steps": 2, "logging_steps": 1, "max_completion_length": 4, "num_generations": 2}
    trainer = trainer_of(policy, AnchorReward(backbone, policy, rows, mine), dataset, tmp_path, **settings)
    trainer.train()
    assert calls == [(0, 2), (1, 2)]
    assert [trainer.state.log_history[0][name] for name in ("mine/seven", "reward/mine/half")] == [7, 0.5]
    assert len(trainer._logs["extra"]["gold"]) == 8


def test_outside_training_the_trainer_state_is_that_of_the_last_step():
    def progress(completions, trainer_state):
        return [trainer_state.global_step / trainer_state.max_steps]

    grader, rollouts = Grader([progress], steps=40), ([Task("t", "p", language="text")], [[]], ["x"])
    assert grader.during(SimpleNamespace(global_step=10, max_steps=40)).grade(*rollouts)[0].reward == 0.25
    assert grader.grade(*rollouts)[0].reward == 1


SOURCE = """
from trl.rewards import get_soft_overlong_punishment

overlong = get_soft_overlong_punishment(4, 4)

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(set(solution_str)), "truth": int(ground_truth)}

def step(completions, trainer_state, **kwargs):
    return [trainer_state.global_step] * len(completions)
"""


def test_a_recipe_trains_on_rewards_of_both_toolkits_and_grades_its_rollouts_again(model_folder, tmp_path, jsonl):
    (tmp_path / "mine.py").write_text(SOURCE)
    load(tmp_path, [{"prompt": [{"role": "user", "content": f"a + {n}"}], "answer": "7"} for n in range(10)])
    settings = {
        "device": "cpu",
        "env": {"name": "math", "data": str(tmp_path / "tasks.jsonl")},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 4, "steps": 2},
        "policy": {"kind": "scorer"},
        "templates": {"opening": {0: "x"}},
        "grpo": {"steps": 2, "batch_size": 4, "group_size": 2},
        "rewards": [{"name": f"{tmp_path}/mine.py:{name}"} for name in ("compute_score", "overlong", "step")],
        "evaluation": {"arms": ["policy"]},
        "logging": {"every": 1},
    }
    results = train(load_recipe(settings), tmp_path / "run")
    logged = [line for line in jsonl(tmp_path / "run/metrics.jsonl") if "reward/step" in line]
    assert [(line["reward/step"], line["reward/compute_score/truth"]) for line in logged] == [(0, 7), (1, 7)]
    assert all(row["rewards"]["compute_score/truth"]["mean"] == 7 for row in results["rows"])
    settings["rewards"][1]["weight"] = 2
    train(load_recipe(settings), tmp_path / "run")
    for record in jsonl(tmp_path / "run/rollouts.jsonl"):
        assert record["reward"] == len(set(record["text"])) - 2 * record["kept"] / 4 + 2
