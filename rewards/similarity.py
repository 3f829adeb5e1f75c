"""Grade a reply by its similarity to real code, as RepoQA and RepoBench do. Nothing is run."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher

from tree_sitter import Node

from anchordlm import InputError, Task
from anchordlm.anchortree.syntax import parse
from anchordlm.rewards.fences import code_blocks, without_thinking
from anchordlm.rewards.languages.common import bare
from anchordlm.rewards.parsing import MAX_CHARACTERS
from anchordlm.rewards.sandbox.jobs import Status, Verdict
from anchordlm.rewards.verifier import Verifier

_ORDERS = 4
_SMOOTHING = 5
_FUNCTIONS = {
    "python": "function_definition",
    "cpp": "function_definition",
    "java": "method_declaration",
    "go": "function_declaration",
    "rust": "function_item",
}
_TYPESCRIPT_FUNCTION = re.compile(r"(?:async )?\bfunction \w+")
_LONG_COMMENTS = {"python": (('"""', "'''"), ('"""', "'''")), "java": (("/*",), ("*/",))}


def comment_mark(language: str) -> str:
    return "#" if language == "python" else "//"


def bleu(candidate: str, reference: str) -> float:
    """Sentence BLEU-4 over words, with the fourth smoothing of Chen and Cherry (2014) in NLTK's form."""
    ours, theirs = candidate.split(), reference.split()
    logs, misses = [], 0
    for order in range(1, _ORDERS + 1):
        grams, known = (Counter(zip(*(words[n:] for n in range(order)), strict=False)) for words in (ours, theirs))
        hits: float = (grams & known).total()
        if not hits and order == 1:
            return 0.0
        if not hits:
            misses += 1
            hits = math.log(len(ours)) / (_SMOOTHING * 2**misses)
        if hits:  # still none for a single word
            logs.append(math.log(hits / max(1, grams.total())))
    return math.exp(min(0.0, 1 - len(theirs) / len(ours)) + math.fsum(logs) / _ORDERS)


def edit_similarity(line: str, reference: str) -> float:
    """difflib's ratio in whole percent, which is what fuzzywuzzy gives where python-Levenshtein isn't installed."""
    return round(100 * SequenceMatcher(None, reference, line).ratio()) / 100


@dataclass(frozen=True, eq=False)
class Needle(Verifier):
    """Passes a function that is nearer to the needle `name` than to the other `needles`, and near enough."""

    name: str
    needles: Mapping[str, str]
    language: str
    threshold: float

    def answer(self, text: str) -> str:
        """The first function in a closed block, or else the first such block, or else all of the reply."""
        text = without_thinking(text)[:MAX_CHARACTERS].encode(errors="replace").decode().strip()
        code = [block.code for block in code_blocks(text) if block.is_closed]
        return next(filter(None, map(self._first_function, code)), code[0] if code else text)

    def __call__(self, task: Task, text: str) -> Verdict:
        answer = self.answer(text)
        scores = {name: bleu(answer, code) for name, code in self.needles.items()}
        nearest, score = max(scores, key=scores.__getitem__), scores[self.name]
        is_nearest = nearest == self.name and score > 0
        passed = is_nearest and score >= self.threshold
        measures = {"BLEU": score, "nearest": float(is_nearest), f"pass at {self.threshold:g}": float(passed)}
        if passed:
            return Verdict(Status.PASSED, share=1.0, measures=measures)
        if is_nearest:
            detail = f"its BLEU with {self.name} is {score:.3f}, under the threshold of {self.threshold:g}"
        else:
            detail = f"it is nearer to {nearest} than to {self.name}" if scores[nearest] else "it is like no needle"
        return Verdict(Status.WRONG_ANSWER, detail, score * is_nearest, measures=measures)

    def _first_function(self, code: str) -> str:
        if self.language == "typescript":
            return _first_typescript_function(code)
        stack: list[Node] = []
        with suppress(InputError):  # too deep to parse
            stack = [parse(code, self.language)] if self.language in _FUNCTIONS else []
        while stack:
            node = stack.pop()
            if node.type == _FUNCTIONS[self.language] and (self.language != "cpp" or _has_plain_name(node)):
                return (node.text or b"").decode()
            stack += reversed(node.children)
        return ""


def _first_typescript_function(code: str) -> str:
    """Find it without a grammar: it ends at the first outermost closing brace that ends a line."""
    plain, depth = bare(code, long_quotes=True), 0
    if start := _TYPESCRIPT_FUNCTION.search(plain):
        for bracket in re.compile(r"[({]|\)|\}(?P<is_last>[ ;\r]*+$)?", re.MULTILINE).finditer(plain, start.end()):
            depth += 1 if bracket[0] in "({" else -1
            if not depth and bracket["is_last"] is not None:
                return code[start.start() : bracket.start() + 1]
    return ""


def _has_plain_name(function: Node) -> bool:
    """In C++, RepoQA takes neither a method nor a function that returns a pointer."""
    declarator = function.child_by_field_name("declarator")
    if declarator is None or declarator.type != "function_declarator":
        return False
    name = declarator.child_by_field_name("declarator")
    return name is not None and name.type == "identifier"


@dataclass(frozen=True)
class NextLine(Verifier):
    """Passes a line with the same words as the task's reference. With `is_reply`, a fenced block holds the line."""

    language: str
    is_reply: bool

    def answer(self, text: str) -> str:
        """The first line that is neither blank nor a comment, or else the first line."""
        if self.is_reply:
            text = without_thinking(text)
            text = next((block.code for block in code_blocks(text[:MAX_CHARACTERS])), text)
        lines, in_comment = text[:MAX_CHARACTERS].lstrip("\n").split("\n"), False
        openers, closers = _LONG_COMMENTS[self.language]
        for line in lines:
            stripped = line.strip()
            if in_comment:
                in_comment = not stripped.endswith(closers)
            elif stripped.startswith(openers):  # as in RepoBench, it can't end on the line where it starts
                in_comment = True
            elif stripped and not stripped.startswith(comment_mark(self.language)):
                return line
        return lines[0]

    def __call__(self, task: Task, text: str) -> Verdict:
        line, reference = self.answer(text), task.reference or ""
        passed, similarity = line.split() == reference.split(), edit_similarity(line, reference)
        measures = {"exact match": float(passed), "edit similarity": similarity}
        if passed:
            return Verdict(Status.PASSED, share=1.0, measures=measures)
        return Verdict(Status.WRONG_ANSWER, f"the next line is {reference.strip():.200}", similarity, measures=measures)
