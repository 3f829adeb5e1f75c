"""What the page's words mean in this run, for a reader who has not seen the docs."""

from typing import NamedTuple

from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.chat import transcript
from anchordlm.report.records import Row, distinct
from anchordlm.report.results import Results
from anchordlm.report.rollouts import Tallies
from anchordlm.report.run_setup import Setup
from anchordlm.report.wording import clip, counted
from anchordlm.utils.text import visible
from anchordlm.utils.validation import as_overrides

_EXAMPLE = 400  # characters of a prompt
_QUESTIONS = {
    "none": "It is the baseline.",
    "none_full": "What do more steps buy?",
    "none_matched": "Is the anchor worth its cost?",
    "none_tuned": "Would better decoding do as well?",
    "best_of_n": "Would sampling again do as well?",
    "fixed_length": "Must the length be chosen?",
    "true_length": "What is the right length worth?",
    "untrained": "Must the choice be learned?",
    "warm_start": "Did reinforcement learning add anything?",
    "fixed": "Would one anchor for all tasks do as well?",
    "shuffled": "Does the anchor's content matter?",
    "random_position": "Does the anchor's position matter?",
    "in_prompt": "Must the words be pinned in the answer?",
    "policy_alone": "Is the backbone needed?",
    "guess_alone": "Does the backbone add to what the policy knows?",
    "policy": "It is the method under study.",
    "oracle": "What is a random hint from a known right answer worth? It is no upper bound on the policy.",
}
_TASKS = {
    "code": "programming problems from the user's own data",
    "countdown": "puzzles in which given numbers must be combined to reach a target",
    "generated": "small generated Python functions to write, each with a constraint such as using a while loop",
    "gsm8k": "GSM8K's school maths word problems",
    "humaneval": "HumanEval's Python functions to write from a docstring",
    "humaneval_infilling": "HumanEval's solutions with a part hidden, to be filled in",
    "humaneval_plus": "HumanEval's Python functions, checked on EvalPlus's further inputs",
    "humaneval_x": "HumanEval-X's functions to write from their documentation",
    "infill": "programs with one line hidden, to be filled in",
    "livecodebench": "LiveCodeBench's contest programming problems",
    "math": "maths problems from the user's own data",
    "math500": "MATH-500's competition maths problems",
    "mbpp": "MBPP's short Python problems",
    "mbpp_plus": "MBPP's short Python problems, checked on EvalPlus's further inputs",
    "prontoqa": "logic questions about made-up rules",
    "prosqa": "logic questions that need a search among made-up rules",
    "repobench": "RepoBench's next lines of code to predict, given other files of the repository",
    "repoqa": "RepoQA's functions to find in a repository from their description",
    "sudoku": "4x4 Sudoku puzzles",
    "swebench": "SWE-bench's issues, each to be resolved by a patch",
    "text": "prompts with no right answer, judged by the rewards alone",
    "word_problems": "generated maths word problems",
}
_POLICIES = {
    "writer": "it writes each anchor and its position as text",
    "guesser": "it guesses the missing text, and the anchor is cut from that guess",
    "scorer": "it scores a menu of candidate anchors, and picks one",
}


class TaskSet(NamedTuple):
    description: str
    example: str  # a prompt


class ArmEntry(NamedTuple):
    name: str
    description: str
    question: str


def task_sets(results: Results, setup: Setup, tallies: Tallies) -> list[TaskSet]:
    def describe(row: Row) -> TaskSet:
        title = row.env_sweep.env if row.env_sweep else row.env
        name = setup.env_name(title)
        source = f" of the env “{title or name}”" if name else ""
        description = f"{counted(row.tasks, 'task')}{source}" + (f": {_TASKS[name]}." if name in _TASKS else ".")
        prompt = tallies[row.key].first_prompt
        if isinstance(prompt, dict):
            before, after = prompt.get("prefix") or "", prompt.get("suffix") or ""
            example = f"{clip(before[::-1], _EXAMPLE)[::-1]}<hole>{clip(after, _EXAMPLE // 2)}"
        else:
            example = clip(transcript(prompt), _EXAMPLE)
        return TaskSet(description, visible(example).rstrip())

    firsts = (next((row for row in results.rows if row.env == env), None) for env in results.main_envs)
    return [describe(row) for row in firsts if row]


def policy_sentence(setup: Setup) -> str:
    """What this run's policy is, or nothing if the folder doesn't say."""
    kind, model = setup.policy.get("kind"), setup.policy.get("model")
    if kind not in _POLICIES:
        return ""
    origin = "a language model trained from scratch" if model == SCRATCH else f"the language model {model}"
    return visible(f"Here {_POLICIES[kind]}." if kind == "scorer" else f"Here {_POLICIES[kind]}. It is {origin}.")


def arms(results: Results) -> list[ArmEntry]:
    def entry(arm: str) -> ArmEntry:
        rows = [row for row in results.base or results.rows if row.arm == arm]
        description = next((row.description for row in results.rows if row.arm == arm and row.description), "")
        if len(rows) == 1 and rows[0].chosen:
            description += f" (it chose {clip(as_overrides(rows[0].chosen), 200)})"
        return ArmEntry(arm, description, _QUESTIONS.get(arm, ""))

    return [entry(arm) for arm in distinct(row.arm for row in results.rows)]
