"""What the judge notes about each example of a try: the lines that ran, the error, and the values that differed."""

import ast
import builtins
import os
import re
import tempfile
from array import array
from traceback import walk_tb
from typing import Any

from .protocol import Observation
from .rpc import ConnectionLost
from .suite import MAX_DETAIL, long_repr
from .tracing import MAX_FRAMES, RAISED_AT

TRACING_SHARE = 0.05  # of the CPU limit, which a try gets on top of it
_STEPS_PER_SECOND = 100_000  # of the CPU limit; tracing this many takes less than that share
_MIN_STEPS, _MAX_STEPS = 2_000, 2**30
_GOT, _EXPECTED, _COMPARED = "__got__", "__expected__", "__compared__"  # variables that asserts are made to set
_NOT_THE_DRAFTS = re.compile(r"(?i:.*(?:expect|want).*)|exp|math|np|numpy|pytest|approx|[A-Z]\w*")
_RESULT = re.compile(r"res|result|got|actual")


class Mismatch(AssertionError):
    """A doctest's output differs. The arguments are the message, the output, and the output that was expected."""

    def __str__(self) -> str:
        return str(self.args[0])


class Observer:
    """The judge's side of tracing.py. The answer can write anything to the file, so it is only read as line numbers."""

    def __init__(self, program: str, cpu_seconds: float) -> None:
        self.file = tempfile.TemporaryFile(dir=".", buffering=0)  # noqa: SIM115
        self._blank = array("i", [0]) * (program.count("\n") + program.count("\r") + 2)
        self._steps_left = min(int(cpu_seconds * _STEPS_PER_SECOND), _MAX_STEPS)

    def begin(self) -> None:
        """Start on an example, which may use half of the steps that are left."""
        self._blank[0] = max(self._steps_left // 2, _MIN_STEPS)
        os.pwrite(self.file.fileno(), self._blank, 0)

    def end(self, error: BaseException | None) -> Observation:
        """Return what has happened since `begin`. `error` is what the example raised."""
        size = len(self._blank) * self._blank.itemsize
        marks = array("i", os.pread(self.file.fileno(), size, 0).ljust(size, b"\0"))
        self._steps_left -= self._blank[0] - min(max(marks[0], 0), self._blank[0])
        lines = sorted((line for line in range(1, len(marks)) if marks[line]), key=marks.__getitem__)
        seen = Observation(tuple(lines), is_complete=marks[0] > 0)
        if error is None or isinstance(error, ConnectionLost):
            return seen
        given = vars(error).get(RAISED_AT)
        raised_at = tuple(line for line in given[:MAX_FRAMES] if type(line) is int) if type(given) is tuple else ()
        if isinstance(error, AssertionError) and not raised_at:
            got, expected = (*(side[:MAX_DETAIL] for side in _compared(error)), None, None)[:2]
            return seen._replace(got=got, expected=expected)
        return seen._replace(error=type(error).__name__[:MAX_DETAIL], raised_at=raised_at)


def _compared(error: AssertionError) -> list[str]:
    """Return the draft's value and the expected one as text, as far as a failed check shows them."""
    if type(error) is Mismatch:
        return [side for side in error.args[1:] if type(side) is str]
    values: Any = ()
    for frame, _ in walk_tb(error.__traceback__):
        names = frame.f_locals
        if frame.f_code.co_qualname in ("TestCase.assertEqual", "TestCase.assertAlmostEqual"):
            return [long_repr(names["first"]), long_repr(names["second"])]
        values = names.get(_COMPARED, ())
        if names is frame.f_globals:  # the next example has the same ones
            names.pop(_COMPARED, None)
    return list(map(long_repr, values))


def keep_compared_values(tree: ast.Module) -> ast.Module:
    """Rewrite each assert in place, so that if it fails, it leaves what it compared in a variable of its frame."""
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]:
        values = _name_sides(node)
        kept = ast.NamedExpr(ast.Name(_COMPARED, ast.Store()), ast.Tuple(values, ast.Load()))
        both = ast.Tuple([kept, node.msg or ast.Constant("")], ast.Load())
        node.msg = ast.Subscript(both, ast.Constant(1), ast.Load())
    return ast.fix_missing_locations(tree)


def _name_sides(node: ast.Assert) -> list[ast.expr]:
    """Make an assert assign its sides to variables. Return expressions for the draft's value and the expected one."""
    got, expected = ast.Name(_GOT, ast.Load()), ast.Name(_EXPECTED, ast.Load())
    match node.test:
        case ast.Compare(ast.Call(ast.Name("abs"), [ast.BinOp(op=ast.Sub()) as gap]), [ast.Lt() | ast.LtE()]):
            gap.left, gap.right = _named_pair(gap.left, gap.right)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, second, *_]) as call if name in (
            "isclose",
            "allclose",
        ) and not any(isinstance(each, ast.Starred) for each in call.args):
            call.args[:2] = _named_pair(first, second)
        case ast.Compare(left, [operator], [right]) as comparison:
            comparison.left, comparison.comparators[0] = _named_pair(left, right)
            if not isinstance(operator, ast.Eq | ast.Is):
                return [got]
        case ast.UnaryOp(ast.Not(), ast.Call() | ast.Name() | ast.Attribute() | ast.Subscript()) as negation:
            negation.operand = _named(_GOT, negation.operand)
            return [got, ast.Constant(False)]
        case ast.Call() | ast.Name() | ast.Attribute() | ast.Subscript():
            node.test = _named(_GOT, node.test)
            return [got, ast.Constant(True)]
        case _:
            return []
    return [got, expected]


def _named(name: str, value: ast.expr) -> ast.expr:
    return ast.NamedExpr(ast.Name(name, ast.Store()), value)


def _named_pair(left: ast.expr, right: ast.expr) -> tuple[ast.expr, ast.expr]:
    first, second = (_EXPECTED, _GOT) if _signs_of_draft(right) > _signs_of_draft(left) else (_GOT, _EXPECTED)
    return _named(first, left), _named(second, right)


def _signs_of_draft(side: ast.expr) -> tuple[bool, bool, bool]:
    """Return whether a side is named as a result is, calls what may be the draft, and uses a variable at all."""
    nodes = list(ast.walk(side))
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - vars(builtins).keys()
    names = {name for name in names if not _NOT_THE_DRAFTS.fullmatch(name)}
    called = {ast.unparse(node.func).partition(".")[0] for node in nodes if isinstance(node, ast.Call)}
    return any(map(_RESULT.fullmatch, names)), bool(names & called), bool(names)
