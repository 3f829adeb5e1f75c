"""Constraints on an answer: how they are written, and how a prompt states them."""

from dataclasses import dataclass

from anchordlm.utils.errors import InputError, suggest

CONSTRUCTS = {
    "class": "a class",
    "comprehension": "a comprehension",
    "for": "a for loop",
    "if": "an if",
    "import": "an import",
    "lambda": "a lambda",
    "loop": "a loop",
    "recursion": "recursion",
    "try": "a try statement",
    "while": "a while loop",
    "with": "a with statement",
    "yield": "yield",
}
FORMATS = {
    "boxed": "in \\boxed{}",
    "hashes": "after ####",
    "sentence": 'after the words "The answer is"',
    "tags": "between <answer> and </answer>",
}
PYTHON_KINDS = ("construct", "call", "name")
COUNTED_KINDS = ("steps", "words", "lines", "characters")
KINDS = (*PYTHON_KINDS, "phrase", "format", *COUNTED_KINDS)


@dataclass(frozen=True)
class Constraint:
    """Something the answer must do, such as `Constraint("avoid", "call", "sorted")` or `("max", "words", "80")`."""

    rule: str  # use or avoid; min or max for a kind that is counted
    kind: str
    value: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", str(self.value))
        rules = ("min", "max") if self.kind in COUNTED_KINDS else ("use", "avoid")
        values = {"construct": CONSTRUCTS, "format": FORMATS}.get(self.kind, [self.value])
        for what, word, known in (
            ("kind", self.kind, KINDS),
            ("rule", self.rule, rules),
            (self.kind, self.value, values),
        ):
            if word not in known:
                raise InputError(f"Constraint '{self}' has an unknown {what} '{word}'. {suggest(word, known)}")
        parts = self.value.split(".") if self.kind == "call" else [self.value]
        if self.kind in PYTHON_KINDS and not all(part.isidentifier() for part in parts):
            raise InputError(f"Constraint '{self}' must end in a plain Python name, such as sorted.")
        if self.kind in COUNTED_KINDS and not (self.value.isdecimal() and len(self.value) < 10):
            raise InputError(f"Constraint '{self}' must end in a whole number.")
        if not self.value.strip():
            raise InputError(f"Constraint '{self}' needs a phrase.")

    def __str__(self) -> str:
        return f"{self.rule} {self.kind} {self.value}"

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        """Read the written form, such as "use construct while". A phrase may be several words, in quotes or not."""
        if len(words := text.strip().split(maxsplit=2)) != 3:
            raise InputError(
                f"Constraint {text!r} must be three words, as in 'use construct while', 'avoid call sorted', "
                "'use phrase therefore' or 'max steps 4'."
            )
        rule, kind, value = words[0].lower(), words[1].lower(), words[2]
        if kind == "phrase" and len(value) > 1 and value[0] + value[-1] in ('""', "''", "“”"):
            value = value[1:-1]
        return cls(rule, kind, value.lower() if kind in ("construct", "format") else value)

    @property
    def sentence(self) -> str:
        """The constraint as a prompt states it."""
        wanted = self.rule == "use"
        if self.kind in COUNTED_KINDS:
            unit = self.kind.removesuffix("s") if int(self.value) == 1 else self.kind
            layout = ", each on a line of its own" if self.kind == "steps" else ""
            return f"Write at {'least' if self.rule == 'min' else 'most'} {self.value} {unit}{layout}."
        if self.kind == "call":
            return f"{'Call' if wanted else 'Do not call'} {self.value}."
        if self.kind == "format":
            return f"{'Give' if wanted else 'Do not give'} the final answer {FORMATS[self.value]}."
        things = {"name": f"the name {self.value}", "phrase": f'the phrase "{self.value}"'}
        return f"{'Use' if wanted else 'Do not use'} {things.get(self.kind) or CONSTRUCTS[self.value]}."
