"""The tasks of the library reasoning-gym."""

import json
from collections import Counter
from dataclasses import fields
from importlib.metadata import version
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from anchordlm.core.task import TEXT, Splits, Task
from anchordlm.envs import Count, Share
from anchordlm.envs.user_data import check_shares, split_by_hash
from anchordlm.rewards.execution import call_in_sandbox
from anchordlm.rewards.gym import GymScorer
from anchordlm.rewards.programs import NO_ANSWER
from anchordlm.rewards.sandbox.protocol import Status
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.logging import bar, log

Item = dict[str, Any]
_SMALLEST_BATCH, _LARGEST_BATCH = 20, 200  # items that one sandboxed process generates
_BATCH_SECONDS, _BATCH_MEMORY_MB = 600, 4096
_DRAWS_PER_TASK = 20  # the most items that are drawn for each task that was asked for
_FEWEST_TASKS = 3  # one for each split
_UNSUPPORTED = {
    "codeio": "some of its programs read the clock or unseeded random numbers, so its tasks change from run to run",
    "composite": "it is a mix of other kinds",
}


def reasoning_gym(
    dataset: str,
    size: Annotated[Count, Field(ge=_FEWEST_TASKS)] = 1000,
    config: dict[str, Any] | None = None,
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0,
    system_prompt: str | None = "default",
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
) -> Splits:
    """Generate puzzles of one kind with reasoning-gym, and grade them with that library's own scorer.

    The library has about a hundred kinds, from arithmetic to logic and games. Install it with
    `pip install 'anchordlm[reasoning-gym]'`.

    ```yaml
    env: {name: reasoning_gym, dataset: chain_sum, size: 2000, config: {max_terms: 3}}
    rewards: [{name: success}, {name: share_passed, weight: 0.2}]
    ```

    **Tasks.** Items are drawn in the library's order until `size` different questions are found. A kind with fewer
    questions gives fewer tasks, with a warning. A hash of each question decides its split, so no question is in two
    splits. One puzzle in two wordings counts as two questions. The items are generated in the sandbox with fixed random
    seeds, so the same options and library version always give the same tasks.

    A task's id is the kind and the item's index, such as `chain_sum/17`. Its reference is the library's answer. Some
    kinds store no answer, and there we use the library's example solution if it scores 1. Your own rewards can
    read `answer` and the item's `metadata` in `task.metadata`.

    **Grading.** The answer is the text in the last `<answer>` and `</answer>` tags, as in the library. A reply with no
    such tags is taken whole, after any thinking. Only a score of 1 counts as success. The reward `share_passed` is the
    library's score with its partial credit, and results show its mean as the measure `score`. Many scorers give partial
    credit to a reply that merely contains the answer. Some also give 1 to a wrong answer: `puzzle24` doesn't check that
    the given numbers are used. We make one correction: in `complex_arithmetic`, the answer `nan` scores 0, not 1.

    **Safety.** Some scorers evaluate the reply as Python. So each reply is scored in a fresh sandboxed process, where
    it can't reach your files or affect another reply's score. A scorer that raises, or exceeds `cpu_seconds` or
    `memory_mb`, fails that reply with a score of 0. To keep a reply from forging its own score, the scorer may evaluate
    only literals, operators and mathematical functions. Other code, such as a comprehension or a call of SymPy's
    `expand`, is scored as an answer that doesn't parse, even if the library would give it credit. This filter is our
    own design, and isn't proven complete. A reply that got past it could forge its own score, but no other.

    **What is left out.** An item is left out if its generator raises, if its scorer rejects the stored answer, or if
    "I don't know." scores 1. A warning counts these items. A kind is refused if most of its items would be left out,
    as with `game_of_life_halting`. `composite` is refused because it mixes kinds, and `codeio` because its tasks
    change from run to run.

    Args:
        dataset: The kind of puzzle, by the library's name for it, such as `chain_sum` or `knights_knaves`.
        size: The number of tasks in all three splits together.
        config: The kind's own options, such as `{max_terms: 3}`. They are checked against the library's config class.
        seed: The library's seed, which the recipe's own `seed` doesn't change. Item `i` is drawn with `seed + i`, so
            seeds that are closer than `size` share most of their items.
        system_prompt: The name of one of the library's system prompts: `default`, `direct`, `simple`, `DeepSeekZero`
            or `chain_of_draft`. Each asks for answer tags. With `none`, the prompt is only the question, and the
            reference has no tags.
        test_share: The share of the tasks that go to the test split.
        validation_share: The share of the tasks that go to the validation split.
    """
    try:
        from reasoning_gym.factory import DATASETS
        from reasoning_gym.utils import SYSTEM_PROMPTS
    except ImportError as error:
        raise InputError(
            f"The env reasoning_gym needs its library ({error}). Run: pip install 'anchordlm[reasoning-gym]'"
        ) from None
    if dataset in _UNSUPPORTED:
        raise InputError(f"env.dataset={dataset} isn't supported, since {_UNSUPPORTED[dataset]}. Name another kind.")
    if dataset not in DATASETS:
        raise InputError(f"Unknown env.dataset '{dataset}'. {suggest(dataset, DATASETS.keys() - _UNSUPPORTED)}")
    if system_prompt is not None and system_prompt not in SYSTEM_PROMPTS:
        choices = [*SYSTEM_PROMPTS, "none"]
        raise InputError(f"Unknown env.system_prompt '{system_prompt}'. {suggest(system_prompt, choices)}")
    check_shares(test_share, validation_share)
    settings = _checked_config(dataset, DATASETS[dataset][1], config or {}, seed)
    system, release = SYSTEM_PROMPTS.get(system_prompt), version("reasoning-gym")
    tasks, questions = [], {}
    for index, item in _draw(dataset, settings, size).items():
        scorer = GymScorer(dataset, settings, release, item["entry"])
        tasks.append(_task(f"{dataset}/{index}", item, system, scorer))
        questions[tasks[-1].task_id] = " ".join(item["question"].casefold().split())
    return split_by_hash(tasks, test_share, validation_share, lambda task: questions[task.task_id])


def _checked_config(kind: str, config_class: type, given: dict[str, Any], seed: int) -> Any:
    """Build the library's config of a kind, after checking the options' names, types and ranges."""
    known = {field.name for field in fields(config_class)} - {"seed", "size"}
    for key in given:
        if key in ("seed", "size"):
            raise InputError(f"Set env.{key} in place of env.config.{key}.")
        if key not in known:
            advice = suggest(key, known) if known else "It has no options."
            raise InputError(f"Unknown key 'env.config.{key}' for {kind}. {advice}")
    try:
        # Read as JSON, a list may stand for a tuple and a string for a date or an enum, while types stay strict.
        text = json.dumps({**given, "seed": seed}, default=str)
        config: Any = TypeAdapter(config_class).validate_json(text, strict=True)
        if hasattr(config, "validate"):
            config.validate()
    except ValidationError as error:
        lines = (
            f"{'.'.join(map(str, ('env.config', *fault['loc'])))}: {fault['msg']}, not {fault['input']!r:.80}."
            for fault in error.errors()
        )
        raise InputError("\n".join(lines)) from None
    except (AssertionError, ValueError, TypeError) as error:
        raise InputError(f"{kind} refuses env.config: {str(error) or 'a value is out of range'}.") from None
    return config


def _draw(kind: str, config: Any, size: int) -> dict[int, Item]:
    """Return up to `size` usable items with different questions, by their index in the library's data set."""
    items: dict[int, Item] = {}
    questions: set[str] = set()
    faults: Counter[str] = Counter()
    batch, drawn = min(max(size, _SMALLEST_BATCH), _LARGEST_BATCH), 0
    with bar(kind, size) as progress:
        while len(items) < size and drawn < _DRAWS_PER_TASK * size:
            before = len(items)
            for item in _generate(kind, config, range(drawn, drawn + batch)):
                if len(items) == size:
                    break
                if "fault" in item:
                    faults[item["fault"]] += 1
                elif item["question"] not in questions:
                    questions.add(item["question"])
                    items[drawn] = item
                drawn += 1
            progress.update(len(items) - before)
            if len(items) == before:
                break
    causes = "; ".join(f"for {count}, {fault}" for fault, count in faults.most_common(3))
    if 2 * faults.total() > drawn:
        raise InputError(
            f"Most of {drawn} items of {kind} can't be used: {causes}. Choose another env.dataset or env.config."
        )
    if faults:
        log.warning("Left out %d of %d items of %s: %s.", faults.total(), drawn, kind, causes)
    shortage = f"{drawn} items of {kind} hold only {len(items)} different questions"
    if len(items) < _FEWEST_TASKS:
        raise InputError(f"{shortage}, which is too few to split. Widen the ranges in env.config.")
    if len(items) < size:
        log.warning("%s, and env.size asks for %d. Widen the ranges in env.config for more.", shortage, size)
    return items


def _generate(kind: str, config: Any, indices: range) -> list[Item]:
    arguments = (kind, config, indices, NO_ANSWER)
    verdict, items = call_in_sandbox(GymScorer.module, "generate", arguments, _BATCH_SECONDS, _BATCH_MEMORY_MB)
    if verdict.status is not Status.PASSED:
        raise InputError(
            f"reasoning-gym couldn't generate items {indices[0]} to {indices[-1]} of {kind} in the sandbox "
            f"({verdict.status}: {verdict.detail}). Try another env.config or env.seed."
        )
    return list(items)


def _task(name: str, item: Item, system: str | None, scorer: GymScorer) -> Task:
    prompt, reference = item["question"], item["answer"]
    if system:
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        reference = None if reference is None else f"<answer>{reference}</answer>"
    metadata = {"answer": item["answer"], "metadata": item["metadata"]}
    return Task(name, prompt, reference=reference, metadata=metadata, language=TEXT, verifier=scorer)
