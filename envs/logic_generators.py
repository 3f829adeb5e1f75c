"""Generators of deduction tasks. All are ours: two simple ones, and two that are fitted to the published files."""

import random
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from anchordlm import InputError

_NAMES = ("Alex", "Fae", "Max", "Polly", "Rex", "Sam", "Stella", "Wren")
_CONCEPTS = [f"{onset}{rhyme}pus" for onset in "dgjlnrtvwyz" for rhyme in ("om", "um")]
_TRAITS = ("bright", "cold", "fast", "happy", "large", "red", "shy", "sweet")
# ProsQA's graphs, as in its validation file.
_NODES, _HOPS = (20, 26), range(3, 7)
_PARENTS = (3, 45, 30, 15, 5, 2)  # how often a node has none, one, and so on
_BARRED = (6, 17, 17)  # how often they may be any nodes, none under the first person, and none under the second

_EASY_NODES = (7, 20)


class Problem(NamedTuple):
    question: str
    steps: Sequence[str]
    answer: str


class Words(NamedTuple):
    names: Sequence[str]
    concepts: Sequence[str]
    traits: Sequence[str]

    @classmethod
    def of(cls, questions: Iterable[str]) -> Self:
        text = " ".join(questions)
        names, concepts = re.findall(r"\b[A-Z][a-z]+(?= is\b)", text), re.findall(r"[a-z]+pus", text.lower())
        traits = [word for word in re.findall(r"\b([a-z]+)\.", text) if "pus" not in word]
        return cls(*(sorted(set(words)) for words in (names, concepts, traits)))

    def sample(self, kind: str, count: int, rng: random.Random) -> list[str]:
        if len(words := getattr(self, kind)) < count:
            raise InputError(
                f"A task needs {count} {kind}, and env.data has {len(words)}. Give a file with more or, for ProntoQA, "
                "lower env.hops."
            )
        return rng.sample(words, count)


def true_or_false(rng: random.Random, hops: int, distractors: int) -> Problem:
    """A rule about a concept that is never reached says the opposite, so the trait's own sentence settles nothing."""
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
    return Problem(
        f"{' '.join(context)} {name} is {facts[0]}. True or false: {name} is {claim}.", steps, str(claim == holds)
    )


def this_or_that(rng: random.Random, hops: int, distractors: int) -> Problem:
    """Two people head two graphs that share no concept, and are drawn alike."""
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


def like_prontoqa(words: Words, hops: int, rng: random.Random, is_easy: bool) -> Problem:
    """Each concept of the chain also leads to a dead end and has a trait, and the person has a second, idle concept.

    A decoy concept has the opposite of the trait that is asked for. An easy task has fewer hops, and half the time its
    decoy agrees, so that a model is paid for reading "not" before it can tell the two rules apart.
    """
    hops = rng.randint(1, max(1, hops - 1)) if is_easy else hops
    (name,), (trait, *traits) = words.sample("names", 1, rng), words.sample("traits", 2 * hops + 1, rng)
    idle, idle_end, decoy, *concepts = words.sample("concepts", 2 * hops + 4, rng)
    chain, ends, (holds, fails) = concepts[:hops], concepts[hops:], rng.sample([trait, f"not {trait}"], 2)

    def one(word: str) -> str:
        return f"{'an' if word[0] in 'aeiou' else 'a'} {word}" if word.endswith("pus") else word

    def rule(concept: str, word: str) -> str:
        plural = f"{concept.capitalize()}es are {word}{'es' * word.endswith('pus')}."
        return rng.choice([plural, plural, f"Each {concept} is {one(word)}.", f"Every {concept} is {one(word)}."])

    rules = list(map(rule, chain, [*chain[1:], holds]))
    context = [
        *rules,
        rule(decoy, rng.choice([holds, fails]) if is_easy else fails),
        *map(rule, [*chain, chain[-1], idle], [*ends, idle_end]),
        *map(rule, [*chain[:-1], *ends[:-1], idle], ["not " * (rng.random() < 0.3) + word for word in traits]),
    ]
    rng.shuffle(context)
    context += [f"{name} is {one(concept)}." for concept in rng.sample([chain[0], idle], 2)]
    steps = [f"{name} is {one(concept)}. {step}" for concept, step in zip(chain, rules, strict=True)]
    claim = rng.choice([holds, fails])
    question = f"{' '.join(context)} True or false: {name} is {claim}."
    return Problem(question, [*steps, f"{name} is {holds}."], str(claim == holds))


def like_prosqa(words: Words, rng: random.Random, is_easy: bool) -> Problem:
    """The answer is the person's farthest leaf, and the other option is a leaf that only the other person reaches.

    In an easy task the graph is two small trees, so that looking a rule up mostly settles the next step.
    """
    path: list[int] = []
    nodes, chances = ((rng.randint(*_EASY_NODES),) * 2, (0, 1)) if is_easy else (_NODES, _PARENTS)
    while len(path) - 1 not in _HOPS:
        (parents, people), root = _graph(rng, rng.randint(*nodes), chances), rng.randrange(2)
        paths, inner = {root: [root]}, {parent for own in parents for parent in own}
        for node, own in enumerate(parents):
            if ways := [paths[parent] for parent in own if parent in paths]:
                paths[node] = [*min(ways, key=len), node]
        leaves = [node for node in range(2, len(parents)) if node not in inner]
        ours, theirs = ([leaf for leaf in leaves if people[leaf] == {person}] for person in (root, 1 - root))
        path = max((paths[leaf] for leaf in rng.sample(ours, len(ours)) if theirs), key=len, default=[])
    names = words.sample("names", parents.count([]), rng)
    concepts = words.sample("concepts", len(parents) - len(names), rng)
    labels = [(concepts if own else names).pop() for own in parents]

    def rule(parent: int, node: int) -> str:
        return f"{'Every ' * bool(parents[parent])}{labels[parent]} is a {labels[node]}."

    context = [rule(parent, node) for node, own in enumerate(parents) for parent in own]
    rng.shuffle(context)
    options = " or ".join(rng.sample([labels[path[-1]], labels[rng.choice(theirs)]], 2))
    steps = [rule(*edge) for edge in pairwise(path)]
    return Problem(f"{' '.join(context)} Is {labels[root]} a {options}?", steps, rule(root, path[-1]))


def _graph(rng: random.Random, nodes: int, chances: Sequence[int]) -> tuple[list[list[int]], list[set[int]]]:
    """For each node its parents, and which of the first two nodes reach it. Deep nodes are the likelier parents."""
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
