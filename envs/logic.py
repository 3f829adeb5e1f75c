"""Deduction over made-up words: ProntoQA and ProsQA. All four generators are our own."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, NamedTuple

from pydantic import Field

from anchordlm.core.task import Splits, Task
from anchordlm.envs import Share
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.rewards.replies import without_end_tokens, without_thinking
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import Row

Size = Annotated[int, Field(ge=0, le=1_000_000)]
Hops = Annotated[int, Field(ge=1, le=8)]
Distractors = Annotated[int, Field(ge=0, le=20)]
_HELD_OUT = {"test": 500, "validation": 200}


class Problem(NamedTuple):
    question: str
    steps: Sequence[str]
    answer: str


Generate = Callable[[random.Random, bool], Problem]  # the flag asks for an easy problem


class Words(NamedTuple):
    """The vocabulary of a set of questions."""

    names: Sequence[str]
    concepts: Sequence[str]
    traits: Sequence[str]

    def sample(self, kind: str, count: int, rng: random.Random) -> list[str]:
        if len(words := getattr(self, kind)) < count:
            raise InputError(
                f"A task needs {count} {kind}, and env.data has {len(words)}. Give a file with more or, for ProntoQA, "
                "lower env.hops."
            )
        return rng.sample(words, count)


def prontoqa(
    data: str | None = None,
    train: Size = 9000,
    hops: Hops = 5,
    distractors: Distractors = 8,
    like_data: bool = False,
    easy_share: Share = 0,
) -> Splits:
    """ProntoQA (Saparov and He, 2023): decide whether a claim follows from rules about made-up words.

    A reply passes if its conclusion names the right option and not the other. Our own generator makes each split that
    `data` doesn't supply, with 200 validation and 500 test tasks. The generated wording is simpler than the published
    wording, so set `like_data` if you test on the published files.

    Args:
        data: Published files in Coconut's or Logic-LM's format.
        train: The number of training tasks to generate.
        hops: The reasoning steps in a generated task. With `like_data`, the vocabulary limits this to 6 for Coconut's
            files and 3 for Logic-LM's.
        distractors: The number of irrelevant rules. Ignored with `like_data`.
        like_data: Make generated tasks imitate those in `data`, and use their vocabulary.
        easy_share: The share of generated training tasks that are smaller, for a curriculum.
    """
    given = _read_splits(data, like_data)
    if like_data:
        return _fill_splits("prontoqa", given, train, partial(_like_prontoqa, _words(given), hops), easy_share)
    return _fill_splits("prontoqa", given, train, _with_sizes(_simple_prontoqa, hops, distractors), easy_share)


def prosqa(
    data: str | None = None,
    train: Size = 9000,
    hops: Hops = 4,
    distractors: Distractors = 14,
    like_data: bool = False,
    easy_share: Share = 0,
) -> Splits:
    """ProsQA (Hao et al., 2024): decide which of two concepts a graph of rules leads to.

    Grading and splits are as in `prontoqa`. With `like_data`, our own generator imitates the published validation file.

    Args:
        data: Published files in Coconut's format.
        train: The number of training tasks to generate.
        hops: The reasoning steps in a generated task. Ignored with `like_data`.
        distractors: The number of irrelevant rules. Ignored with `like_data`.
        like_data: As in `prontoqa`.
        easy_share: As in `prontoqa`.
    """
    given = _read_splits(data, like_data)
    draw = partial(_like_prosqa, _words(given)) if like_data else _with_sizes(_simple_prosqa, hops, distractors)
    return _fill_splits("prosqa", given, train, draw, easy_share)


def is_concluded(task: Task, text: str) -> bool:
    """Whether a reply's conclusion names the right option, and not the wrong one."""
    return bool(_verdict(task, text))


def right_or_guess(task: Task, anchors: object, text: str) -> float:
    """Reward a right reply with 1, a wrong one with 0, and one that names neither option with 0.5, as a guess."""
    return 0.5 if (verdict := _verdict(task, text)) is None else float(verdict)


def _verdict(task: Task, text: str) -> bool | None:
    """Return whether a reply is right, or None if its conclusion names neither option."""
    words, right, wrong = _conclusion(text), task.metadata["right"], task.metadata["wrong"]
    return not words & {wrong, "not"} if words & {right, wrong} else None


def _conclusion(text: str) -> set[str]:
    """Return the words after the last run of #, or else in the last sentence."""
    text = without_thinking(without_end_tokens(text)).strip()
    stated = text.rpartition("##")[2] if "##" in text else re.split(r"(?<=[.!?])\s+|\n", text)[-1]
    return set(re.findall(r"[a-z]+", stated.lower()))


def _read_splits(data: str | None, is_needed: bool) -> dict[str, list[Task]]:
    if is_needed and not data:
        raise InputError("env.like_data takes its words from the published files. Name those in env.data.")
    by_split: dict[str, list[Task]] = defaultdict(list)
    if data:
        expected = "a record with question, steps and answer, or with context, question, options and answer"
        given = load_rows(data, HubSet(data), ["question", "answer"])
        for split, task in convert_rows(given, lambda row: (row.split or "test", _task(_read_problem(row))), expected):
            by_split[split].append(task)
        if not by_split["test"]:  # Logic-LM publishes only a file called dev
            by_split["test"] = by_split.pop("validation", [])
    return by_split


def _words(given: dict[str, list[Task]]) -> Words:
    """Return the vocabulary of the published validation tasks, or else of the test tasks."""
    text = " ".join(str(task.prompt) for task in given["validation"] or given["test"])
    names, concepts = re.findall(r"\b[A-Z][a-z]+(?= is\b)", text), re.findall(r"[a-z]+pus", text.lower())
    traits = [word for word in re.findall(r"\b([a-z]+)\.", text) if "pus" not in word]
    return Words(*(sorted(set(words)) for words in (names, concepts, traits)))


def _with_sizes(generate: Callable[[random.Random, int, int], Problem], hops: int, distractors: int) -> Generate:
    def draw(rng: random.Random, is_easy: bool) -> Problem:
        sizes = (rng.randint(1, hops), rng.randint(0, distractors)) if is_easy else (hops, distractors)
        return generate(rng, *sizes)

    return draw


def _fill_splits(name: str, by_split: dict[str, list[Task]], train: int, draw: Generate, easy_share: float) -> Splits:
    """Generate each split that the data doesn't give, with no question twice, and number all the tasks."""
    asked = {task.prompt for tasks in by_split.values() for task in tasks}
    for split, size in (_HELD_OUT | {"train": train}).items():
        if by_split[split]:
            continue
        for number in range(size):
            is_easy = split == "train" and number < easy_share * size
            problem = draw(random.Random(f"{name}/{split}/{number}"), is_easy)
            if problem.question not in asked:
                asked.add(problem.question)
                by_split[split].append(_task(problem))

    def numbered(split: str) -> list[Task]:
        return [replace(task, task_id=f"{name}/{split}/{number}") for number, task in enumerate(by_split[split])]

    return Splits(numbered("train"), numbered("validation"), numbered("test"))


def _read_problem(row: Row) -> Problem:
    fields = row.fields
    if "options" not in fields:
        return Problem(fields["question"], fields["steps"], str(fields["answer"]))
    options = dict(option.split(") ") for option in fields["options"])
    question = f"{fields['context']} {fields['question']}"
    return Problem(question, fields.get("explanation", []), options[fields["answer"].upper()])


def _task(problem: Problem) -> Task:
    question, steps, answer = problem
    if isinstance(steps, str):
        raise TypeError("steps must be a list")
    if not question.strip():
        raise InputError("The question is empty.")
    right = ["", *re.findall(r"[a-z]+", answer.lower())][-1]
    offered = [("true", "false"), *re.findall(r"(\w+)\s+or\s+(?:an?\s+)?(\w+)\s*\?", question.lower())]
    options = set(offered[0 if right in offered[0] else -1])
    if right not in options or len(options) < 2:
        raise InputError(
            f"The answer {answer!r:.60} must be True, False, or end in X or Y where the question closes with 'X or Y?'."
        )
    (wrong,) = options - {right}
    names = re.findall(r"\w+pus|\b[A-Z]\w*(?= is\b)", " ".join(steps))
    important = list(dict.fromkeys(word.lower() if word.endswith("pus") else word for word in names))
    metadata = {"right": right, "wrong": wrong, "important": important}
    reference = "\n".join([*steps, f"#### {answer}"])
    return Task("", question, reference=reference, metadata=metadata, verifier=is_concluded)


# Generators

_NAMES = ("Alex", "Fae", "Max", "Polly", "Rex", "Sam", "Stella", "Wren")
_CONCEPTS = [f"{onset}{rhyme}pus" for onset in "dgjlnrtvwyz" for rhyme in ("om", "um")]
_TRAITS = ("bright", "cold", "fast", "happy", "large", "red", "shy", "sweet")
# The shape of ProsQA's graphs, as measured on its validation file.
_NODES, _HOPS = (20, 26), range(3, 7)
_PARENTS = (3, 45, 30, 15, 5, 2)  # the relative frequency of nodes with no parent, one parent, and so on
_BARRED = (6, 17, 17)  # how often parents are any nodes, none that person 0 reaches, or none that person 1 does
_EASY_NODES = (7, 20)


def _simple_prontoqa(rng: random.Random, hops: int, distractors: int) -> Problem:
    """Generate a simple ProntoQA problem.

    A rule about a concept that is never reached says the opposite, so finding the trait in the text settles nothing.
    """
    name, (trait, *others) = rng.choice(_NAMES), rng.sample(_TRAITS, len(_TRAITS))
    decoy, *concepts = rng.sample(_CONCEPTS, len(_CONCEPTS))
    chain, (holds, fails) = concepts[:hops], rng.sample([trait, f"not {trait}"], 2)
    facts = [f"a {concept}" for concept in chain] + [holds]
    rules = [f"Every {concept} is {fact}." for concept, fact in zip(chain, facts[1:], strict=True)]
    idle = [f"Every {concept} is {other}." for concept in (decoy, *chain, *concepts[-3:]) for other in others]
    context = [*rules, f"Every {decoy} is {fails}.", *rng.sample(idle, distractors)]
    rng.shuffle(context)
    claim = rng.choice([holds, fails])
    steps = [f"{name} is {fact}. {rule}".strip() for fact, rule in zip(facts, [*rules, ""], strict=True)]
    question = f"{' '.join(context)} {name} is {facts[0]}. True or false: {name} is {claim}."
    return Problem(question, steps, str(claim == holds))


def _simple_prosqa(rng: random.Random, hops: int, distractors: int) -> Problem:
    """Generate a simple ProsQA problem, in which two people head two similar graphs that share no concept."""
    names, concepts = rng.sample(_NAMES, 2), rng.sample(_CONCEPTS, len(_CONCEPTS))
    context, paths = [], []
    for name, chain in zip(names, (concepts[::2], concepts[1::2]), strict=True):
        paths.append([f"{name} is a {chain[0]}.", *(f"Every {a} is a {b}." for a, b in pairwise(chain[:hops]))])
        branches = [f"Every {a} is a {b}." for at, b in enumerate(chain) if at >= hops for a in chain[:at]]
        context += paths[-1] + rng.sample(branches, distractors // 2)
    rng.shuffle(context)
    ends = concepts[2 * hops - 2 : 2 * hops]
    question = f"{' '.join(context)} Is {names[0]} a {' or '.join(rng.sample(ends, 2))}?"
    return Problem(question, paths[0], f"{names[0]} is a {ends[0]}.")


def _like_prontoqa(words: Words, hops: int, rng: random.Random, is_easy: bool) -> Problem:
    """Generate a problem like those of the published ProntoQA.

    Each concept of the chain also leads to a dead end and has a trait, and the person has a second, idle concept.
    A decoy concept has the opposite of the trait that is asked for. An easy task has fewer hops, and half the time its
    decoy agrees, so that a model is rewarded for reading "not" before it can tell the two rules apart.
    """
    hops = rng.randint(1, max(1, hops - 1)) if is_easy else hops
    (name,), (trait, *traits) = words.sample("names", 1, rng), words.sample("traits", 2 * hops + 1, rng)
    idle, idle_end, decoy, *concepts = words.sample("concepts", 2 * hops + 4, rng)
    chain, ends, (holds, fails) = concepts[:hops], concepts[hops:], rng.sample([trait, f"not {trait}"], 2)

    def with_article(word: str) -> str:
        return f"{'an' if word[0] in 'aeiou' else 'a'} {word}" if word.endswith("pus") else word

    def rule(concept: str, word: str) -> str:
        ending = "es" if word.endswith("pus") else ""
        plural, singular = f"{concept.capitalize()}es are {word}{ending}.", f"{concept} is {with_article(word)}."
        return rng.choice([plural, plural, f"Each {singular}", f"Every {singular}"])

    rules = list(map(rule, chain, [*chain[1:], holds]))
    context = [
        *rules,
        rule(decoy, rng.choice([holds, fails]) if is_easy else fails),
        *map(rule, [*chain, chain[-1], idle], [*ends, idle_end]),
        *map(rule, [*chain[:-1], *ends[:-1], idle], [f"not {word}" if rng.random() < 0.3 else word for word in traits]),
    ]
    rng.shuffle(context)
    context += [f"{name} is {with_article(concept)}." for concept in rng.sample([chain[0], idle], 2)]
    steps = [f"{name} is {with_article(concept)}. {step}" for concept, step in zip(chain, rules, strict=True)]
    claim = rng.choice([holds, fails])
    question = f"{' '.join(context)} True or false: {name} is {claim}."
    return Problem(question, [*steps, f"{name} is {holds}."], str(claim == holds))


def _like_prosqa(words: Words, rng: random.Random, is_easy: bool) -> Problem:
    """Generate a problem like those of the published ProsQA.

    The answer is the person's farthest leaf, and the other option is a leaf that only the other person reaches.
    In an easy task the graph is two small trees, so that looking a rule up mostly settles the next step.
    """
    path: list[int] = []
    nodes, chances = ((rng.randint(*_EASY_NODES),) * 2, (0, 1)) if is_easy else (_NODES, _PARENTS)
    while len(path) - 1 not in _HOPS:
        (parents, people), root = _graph(rng, rng.randint(*nodes), chances), rng.randrange(2)
        paths, inner = _shortest_paths(parents, root), {parent for own in parents for parent in own}
        leaves = [node for node in range(2, len(parents)) if node not in inner]
        ours, theirs = ([leaf for leaf in leaves if people[leaf] == {person}] for person in (root, 1 - root))
        path = max((paths[leaf] for leaf in rng.sample(ours, len(ours)) if theirs), key=len, default=[])
    names = words.sample("names", parents.count([]), rng)
    concepts = words.sample("concepts", len(parents) - len(names), rng)
    labels = [(concepts if own else names).pop() for own in parents]

    def rule(parent: int, node: int) -> str:
        subject = f"Every {labels[parent]}" if parents[parent] else labels[parent]
        return f"{subject} is a {labels[node]}."

    context = [rule(parent, node) for node, own in enumerate(parents) for parent in own]
    rng.shuffle(context)
    options = " or ".join(rng.sample([labels[path[-1]], labels[rng.choice(theirs)]], 2))
    steps = [rule(*edge) for edge in pairwise(path)]
    return Problem(f"{' '.join(context)} Is {labels[root]} a {options}?", steps, rule(root, path[-1]))


def _shortest_paths(parents: list[list[int]], root: int) -> dict[int, list[int]]:
    paths = {root: [root]}
    for node, own in enumerate(parents):
        if ways := [paths[parent] for parent in own if parent in paths]:
            paths[node] = [*min(ways, key=len), node]
    return paths


def _graph(rng: random.Random, nodes: int, chances: Sequence[int]) -> tuple[list[list[int]], list[set[int]]]:
    """Draw each node's parents, preferring deep ones, and note which of the people, nodes 0 and 1, reach it."""
    parents: list[list[int]] = [[], []]
    people, depths = [{0}, {1}], [0, 0]
    for node in range(2, nodes):
        (barred,), (count,) = rng.choices([-1, 0, 1], _BARRED), rng.choices(range(len(chances)), chances)
        allowed = [other for other in range(node) if barred not in people[other]]
        own = sorted(allowed, key=lambda other: rng.expovariate(1 + 1.5 * depths[other]))[:count]
        parents.append(own)
        people.append({person for parent in own for person in people[parent]})
        depths.append(1 + min((depths[parent] for parent in own), default=-1))
    return parents, people
