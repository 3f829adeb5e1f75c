"""What a reviser reads of a draft: the lines that may be at fault, and how much each word surprises the models."""

import ast
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, islice, pairwise, takewhile
from typing import Any

from anchordlm import rewards
from anchordlm.backbones.backbone import Backbone
from anchordlm.causal_lm.variants import TextReader
from anchordlm.core.canvas import Gap, Hole
from anchordlm.core.chat import as_text
from anchordlm.denoising.drafts import Draft, GapPrediction, predict_gaps
from anchordlm.policy.reviser.attempts import Version
from anchordlm.policy.reviser.spans import Lexeme, Span, lexemes
from anchordlm.rewards.parsing import FUNCTION_NODES, is_valid, line_span, parse
from anchordlm.rewards.sandbox.protocol import Status

READING_PASSES = 5  # each masks every fifth word
_SECTION = 3000  # characters; a longer draft is read in sections of at most this size
_MOST_SECTIONS = 3
_MOST_DOUBT = 8.0  # nats
_PROMPT_READ = 2000  # characters at the end of the prompt, which the causal LM reads


def cut_into_sections(text: str) -> list[Span]:
    """Cut a long text before a definition, so that a function is read in one piece, or else at a line or a space."""
    patterns = r"(?m)^[ \t]*(?:async def|def|class) ", r"(?m)^", " "
    kinds_of_places = [[match.start() for match in re.finditer(pattern, text)] for pattern in patterns]
    cuts = [0]
    while (furthest := cuts[-1] + _SECTION) < len(text):
        fitting = (places[max(0, bisect_right(places, furthest) - 1) :][:1] for places in kinds_of_places)
        cuts.append(next((at for last in fitting for at in last if cuts[-1] < at <= furthest), furthest))
    return list(pairwise([*cuts, len(text)]))


class DraftLines:
    """A draft's lines, which count from 1, and what its try says of them."""

    def __init__(self, version: Version) -> None:
        self.version, self.task, self.text = version, version.task, version.text
        self.rows = self.text.split("\n")
        self.starts = [0, *accumulate(len(row) + 1 for row in self.rows)]
        self.starts[-1] = len(self.text)
        results = version.tried.results
        self.failures = [result for result in results if result.status is not Status.PASSED]
        self.passes = [result for result in results if result.status is Status.PASSED]
        self._is_whole_program = is_valid(self.text) and not (self.task.hole or self.task.project)

    def number(self, character: int) -> int:
        return min(bisect_right(self.starts, character), len(self.rows))

    def indent(self, number: int) -> int:
        return len(self.rows[number - 1]) - len(self.rows[number - 1].lstrip(" \t"))

    def block(self, number: int, indent: int, last: int) -> list[int]:
        """Return the lines below one, up to `last`, until one is indented by no more than `indent`."""
        filled = (below for below in range(number + 1, last + 1) if self.rows[below - 1].strip())
        return list(takewhile(lambda below: self.indent(below) > indent, filled))

    def program(self, text: str) -> str:
        """Return the program that a revised draft stands for."""
        return text if self._is_whole_program else rewards.program(self.task, text)

    def key(self, text: str) -> str | None:
        """Return what is equal for two texts that differ only in layout, or None for Python that doesn't compile."""
        if not self.task.is_python:
            return " ".join(text.split())
        source = self.program(text)
        return ast.dump(parse(source)) if is_valid(source) else None

    def around(self, span: Span) -> tuple[str, str]:
        """Return the text before a span and after it, with `pass` for the body of each function that lies there."""
        rows = [self.text[start:end] for start, end in pairwise(self.starts)]
        first, last = self.number(span[0]) - 1, self.number(max(span[0], span[1] - 1)) - 1
        has_own_lines = self._is_whole_program and self.task.is_python and not re.search(r"\r(?!\n)", self.text)
        nodes = parse(self.text).body if has_own_lines else []  # Python also ends a line at a lone carriage return
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                nodes += node.body
            elif isinstance(node, FUNCTION_NODES):
                whole, (start, *_) = line_span(node), line_span(node.body[0])
                indent = rows[start][: node.body[0].col_offset]
                if indent.isspace() and (whole.stop <= first or whole.start > last):
                    rows[start : whole.stop] = [f"{indent}pass\n", *[""] * (whole.stop - start - 1)]
        before, after = self.text[self.starts[first] : span[0]], self.text[span[1] : self.starts[last + 1]]
        return "".join(rows[:first]) + before, after + "".join(rows[last + 1 :])

    def suspicion(self, number: int) -> float:
        """Return a line's Ochiai score: 1 if it ran in all the failed examples and in no other, and 0 if in none."""
        failed, passed = (sum(number in each.lines for each in results) for results in (self.failures, self.passes))
        return failed / math.sqrt(len(self.failures) * (failed + passed)) if failed else 0.0

    @cached_property
    def code(self) -> dict[int, list[Lexeme]]:
        """The lexemes of each line that has any, but for comments and docstrings."""
        found = (each for each in lexemes(self.text, self.task.is_code) if each.kind != "comment")
        return {number: list(line) for number, line in groupby(found, lambda each: self.number(each.start))}

    @cached_property
    def editable(self) -> dict[int, list[Lexeme]]:
        """The lexemes of each line that may be changed.

        In code, comments stay. Once an example has failed, so do signatures, and a function's lines that none ran.
        """
        ran = frozenset().union(*(result.lines for result in self.version.tried.results)) if self.failures else ()
        editable, function_indent = {}, math.inf  # of the outermost function that is open
        for number, line in self.code.items():
            if self.indent(number) <= function_indent and line[0].kind != "closing":
                is_function = "def" in (each.text for each in line[:2])
                function_indent = self.indent(number) if is_function else math.inf
            if not ran or number in ran or (function_indent == math.inf and line[0].text != "class"):
                editable[number] = line
        return editable

    def sections(self) -> list[Span]:
        """Return the parts of the draft to read: all of a short one, and the most suspicious few of a long one."""

        def rank(span: Span) -> tuple[float, int]:
            numbers = range(self.number(span[0]), self.number(span[1] - 1) + 1)
            scores = [self.suspicion(number) for number in numbers if number in self.editable]
            return max(scores, default=-1), sum(each.error_line in numbers for each in self.failures)

        ranked = sorted(cut_into_sections(self.text), key=rank, reverse=True)[:_MOST_SECTIONS]
        return sorted(span for span in ranked if rank(span)[0] > 0 or rank(ranked[0])[0] <= 0)


class DraftView:
    """One section of a draft, as the backbone and any causal LM read it. The causal LM reads when it is first used.

    Attributes:
        predictions: What the backbone would write in the place of each word, once `read_words` has asked it.
        passes: The backbone's passes so far.
    """

    def __init__(self, backbone: Backbone, causal_lm: tuple[Any, Any] | None, lines: DraftLines, span: Span) -> None:
        self.backbone, self.causal_lm, self.lines, self.span, self.text = backbone, causal_lm, lines, span, lines.text
        self.prompt = backbone.codec.prompt(lines.task)
        self.draft = Draft(backbone.codec, self.prompt, self.text, span)
        self.editable = {
            number: inside
            for number, line in lines.editable.items()
            if (inside := [each for each in line if span[0] <= each.start and each.end <= span[1]])
        }
        self.predictions: dict[Gap, GapPrediction] = {}
        self.passes = self._backbone_flops = 0
        self._around = lines.around(span)

    def outline(self, text: str) -> str:
        """Shorten the draft, or an edit of this section, so that linting each edit of a long file takes little time."""
        start, end = self.span
        return text[start : len(text) - len(self.text) + end].join(self._around)

    @property
    def flops(self) -> int:
        reader = vars(self).get("reader")
        return self._backbone_flops + (reader.flops if reader else 0)

    def count_pass(self, gaps: Sequence[Gap]) -> None:
        size = self.draft.start(gaps)[0].size
        self._backbone_flops += self.backbone.cost.forward(size, size, sum(gap.length for gap in gaps))
        self.passes += 1

    @cached_property
    def words(self) -> list[Gap]:
        """A gap of its own length for each token of the editable lines. The tokens of one word share a gap."""
        text = self.text
        cuts = sorted({at for at in self.draft.bounds if not re.fullmatch(r"\w\w", text[max(at - 1, 0) : at + 1])})
        words = []
        for start, end in pairwise(cuts):
            line = self.editable.get(self.lines.number(end - 1))
            if line and end <= line[-1].end and (length := len(self.draft.tokens(start, end))):
                words.append(Gap(start, end, length))
        return words

    def words_in(self, start: int, end: int) -> list[Gap]:
        """Return the words that overlap a span of characters."""
        first = bisect_right(self.words, start, key=lambda word: word.end)
        return self.words[first : bisect_left(self.words, end, key=lambda word: word.start)]

    @cached_property
    def log_probs(self) -> dict[Gap, float]:
        """The backbone's log-probability of each word as it stands."""
        return {word: each.log_prob(self.draft.tokens(word.start, word.end)) for word, each in self.predictions.items()}

    @cached_property
    def doubts(self) -> dict[Gap, float]:
        """By how many nats the backbone prefers its own choice to each word."""
        return {
            word: each.log_probs[:, 0].sum().item() - self.log_probs[word] for word, each in self.predictions.items()
        }

    @cached_property
    def reader(self) -> TextReader | None:
        if not self.causal_lm:
            return None
        before = self.prompt.prefix if isinstance(self.prompt, Hole) else as_text(self.prompt)
        return TextReader(*self.causal_lm, before[-_PROMPT_READ:], self.text, self.span)

    def doubt(self, start: int, end: int) -> float:
        """Return how much the backbone and the causal LM together doubt a span of characters."""
        backbone = max((self.doubts[word] for word in self.words_in(start, end)), default=0)
        return min(backbone, _MOST_DOUBT) + min(self.reader.doubt(start, end) if self.reader else backbone, _MOST_DOUBT)


def predict(rows: Mapping[DraftView, Sequence[Sequence[Gap]]]) -> dict[DraftView, list[dict[Gap, GapPrediction]]]:
    """Make a pass for each row of gaps, in batches that all the views share, and count it towards its view's cost.

    A row that outgrows the context takes several passes.
    """
    parts = {view: list(map(view.draft.split, own)) for view, own in rows.items()}
    passes = [(view, gaps) for view, own in parts.items() for row in own for gaps in row]
    for view, gaps in passes:
        view.count_pass(gaps)
    made = iter(predict_gaps(passes[0][0].backbone, [(view.draft, gaps) for view, gaps in passes]) if passes else ())
    return {
        view: [{gap: each for part in islice(made, len(row)) for gap, each in part.items()} for row in own]
        for view, own in parts.items()
    }


def read_words(views: Sequence[DraftView]) -> None:
    """Give each view its `predictions`."""
    rows = {
        view: [view.words[first::READING_PASSES] for first in range(min(READING_PASSES, len(view.words)))]
        for view in views
    }
    for view, predicted in predict(rows).items():
        view.predictions = {word: prediction for row in predicted for word, prediction in row.items()}
