"""Find the values in prose, each with its sign, fraction, power, function and scale, and choose among them."""

# ruff: noqa: RUF001
import re

from anchordlm.rewards.maths.parser import FUNCTIONS, MEASURE, SCALES

_DISPLAYED = r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\((?s:.{1,1000}?)\\\)"
FORMULA = rf"{_DISPLAYED}|(?<!\\)\$(?! )(?:\\\$|[^$\n]){{1,1000}}?(?<![ \\])\$(?!\d)"
_DECIMAL = r"(?:\d+(?:(?:[.,':]|\{,\}|\\,|,\\!)\d+)*|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = rf"(?<!from )(?<![Rr]ound )(?<![Rr]ounding )(?<!\$){_DECIMAL} (?:to|through) {_DECIMAL}"
_NUMBER = rf"\d+ \d+/\d+|{_RANGE}|\d{{1,3}}(?: \d{{3}})+(?![\d-])(?:[.,]\d+)?|{_DECIMAL}"
_COMMAND = r"\\(?!text|mbox|math[rb]|boxed|fbox|q?quad|begin|end|hline|approx)[a-zA-Z]+"
_TUPLE = r"[(\[{](?=[^()\[\]{}\n]{1,60}?, )(?:(?![A-Za-z]{3})[^()\[\]{}\n]){3,200}+[)\]}]"
_FUNCTION = rf"(?:{FUNCTIONS})(?:_\{{?\d+\}}?)? ?|(?:floor|ceil|round|int|max|min)(?=\()"
_BEFORE = rf"(?:[-+±√∛({{\[€£¥₹]|\\?\$(?=[-.\d])|{_FUNCTION})"
_ATOM = rf"(?:{FORMULA}|{_TUPLE}|{_NUMBER}|{_COMMAND}|(?:pi|[a-z])(?![A-Za-z'])|[A-Z](?= ?[+/^] ?\d)|[π∞])"
_AFTER = rf"(?:[)}}\]°]|\.\.\.(?=\d)| ?\\?%|!(?= ?[-+*/×).=])|(?<=[\d)}}])(?!pi|{FUNCTIONS}|x\d)[A-Za-z]+)"
_SIGN = r" ?(?:[-+/^×÷·=<>≤≥≠≈±∪]|[<>!]=|\\(?:times|cdot|div|approx|[gln]eq?)(?![a-z])) ?|_|(?<=\d) : (?=\d)"
_STARS = r" \*\* (?=\d)|\*\*(?:/| or )\*\*|\*\*(?=[-\d(])| \* |\*"
_CONJUNCTION = r" (?:n?or|and|over|out of|choose|remainder|mod) (?=[-$.\d\\(]|[a-z] ?[=<>≤≥])|(?<=%) of "
_COMMA = r"[,;] (?=-?\(?\d[-+*/() \d.]{0,40}?(?:[,.;] | or | and |\.?\n|\.?$))"
_PRODUCT = rf" x |x(?=\d)|(?=[({{√∛π]|pi|{FUNCTIONS}|{_COMMAND})| (?=[√∛π]|pi\b|sqrt|{_COMMAND})"
_TWO_AMOUNTS = rf" (?:{MEASURE}|h)(?:,| and)? (?=\d+ {MEASURE})| (?:more|less) than (?=\d++(?! \w))"
_OPERATOR = f"{_TWO_AMOUNTS}|{_COMMA}|{_STARS}|{_SIGN}|{_CONJUNCTION}|{_PRODUCT}"  # what joins terms into one value
_TERM = rf"(?:{_BEFORE}{{0,20}}?{_ATOM}{_AFTER}{{0,20}}+)"
_SCALE = rf"(?i:(?:\*\*)?[ -](?:{'|'.join(SCALES)}|factorial)s?\b)*"
_AREA = r" (?:[A-Za-z]{1,12}|\\text\{[^{}]{1,20}\})\^\{?[23]\}?| (?:square|cubic) [a-z]+"  # its power is no value
_UNIT = rf"(?:{_AREA}|(?:\*\*)? (?:(?:{MEASURE}|[mg]\b)(?:/[a-z]+(?:\^\{{?[23]\}}?)?)?|(?i:[ap]\.?m\b)))?"
# A denial belongs to the value after it, as does a name that is joined to it.
_NOT = r"(?:not|cannot|\w{2,6}n't)(?: equal to| (?!is|are)[a-z]+)?"  # with any verb, as in "doesn't sell 64"
DENIAL = rf"(?:{_NOT}|never|neither|except|anything but|rule out|than|twice|double|(?:half|third|square) of)"
_QUALIFIER = rf"\b{DENIAL} |(?:before|after) (?=\d\d?:)|[A-Za-z|][\w|]{{0,12}} ?[/+^] ?"
_START = r"(?:(?<![A-Za-z\d.^_\\])|(?<=[A-Za-z]\.)(?=\d)|(?=\\|\$|[(√π]))(?!(?<=[)%])-)"
_VALUE = re.compile(rf"{_START}(?:{_QUALIFIER})?{_TERM}(?:(?:{_OPERATOR}){_TERM})*+{_SCALE}{_UNIT}")
OR = r"\b(?:or|maybe|possibly|perhaps|или)\b"
# An option's letter is no article and no part of a formula. Letters in a row are one value.
_LETTER = r"(?:\([a-jA-J]\)|(?<![\w\\'°~+^/(-])(?!(?<!ion )[AI] (?!is|or|and|rather)[a-z])[A-J](?![\w'+^/-]| [+^/=]))"
_LETTERS = rf"{_LETTER}(?:(?:[^A-Za-z]|{OR}|and|then|option){{1,40}}?{_LETTER})*+(?!\W* is (?:not|wrong|inc|too))"
LABEL = r"(?<![\w(])(?:\([a-j]\)|\(?[A-J][).:])[ ~]"
# The letters that choose nothing: the C of "(B) I and C", of "anything but C", and of "20 degrees C".
_OPTION = rf"(?P<label>{LABEL})(?!and\b|{OR})(?:(?!{LABEL}|{OR} (?:option )?[A-J]\b|[,.;] |\bis\b).)*+"
_NAME = r"(?:(?i:vitamin|degrees) |~ ?)[A-J]\b"
_NO_CHOICE = re.compile(rf"{_OPTION}|\b{DENIAL} \W{{0,3}}[A-J]\b(?: nor [A-J])?|{_NAME}")
ASIDE = r", (?!or |and )(?=[^\s,]+ (?!or |and )[^\W_A-Z])"  # "yes, 7 is prime", unlike "red, green or blue"
_COMMENT = r"(?:clear|correct|right|unique|helpful|obvious|[a-z]+ (?:with|on|by|in|to|above))\b"
find_phrases = re.compile(rf"(?m)^(?!(?:also |now |indeed )?{_COMMENT})\**\w(?:(?!{ASIDE})[^.!\n])*").finditer
_NUMERAL = re.compile(r"\d+(?:[,./:]\d+)*")
# What comes before a value that is only a remark, and before one that may be, as in "64 tickets in 2 days".
_REMARK = re.compile(r"(?i)(?:\b(?:step|part|equation|question|every|rather|instead of|when) |[a-z] \()$")
_PREPOSITION = re.compile(r"\b(?:in|for|after|at|on|from|over|across|per|among|with|the|all|those|his|her|their) $")


def find_values(text: str) -> list[re.Match[str]]:
    """Find the values in respelled text. A formula with no number in it counts only if there is nothing else."""
    values = list(_VALUE.finditer(text))
    numeric = [value for value in values if re.search(r"\d|pi\b|[π∞]|\\infty", value[0])]
    return numeric or [value for value in values if re.match(FORMULA, value[0])]


def find_choices(text: str) -> list[re.Match[str]]:
    """Find the letters of the options that a text chooses."""
    blanked = _NO_CHOICE.sub(lambda match: (match["label"] or "_").ljust(len(match[0])), text)
    return list(re.finditer(rf"{_LETTERS}|^[a-j](?=\)|$)", blanked))


def foremost(values: list[re.Match[str]], question: str) -> re.Match[str]:
    """Choose a sentence's answer: a value in bold, or else the last. Remarks and the question's numbers come last."""
    given = _NUMERAL.findall(question.replace(",", ""))

    def rank(value: re.Match[str]) -> tuple[bool, ...]:
        before, after = value.string[: value.start()][-20:], value.string[value.end() :][:2]
        is_remark = _REMARK.search(before) or re.match(r"(?:is)?n[o']t |\(\d+ [^(),]*\)$", value[0])
        is_given = " ".join(_NUMERAL.findall(value[0].replace(",", ""))) in given and not before.endswith(" is ")
        is_circumstance = _PREPOSITION.search(before) and not re.search(r"[\d)] ?=", value[0])
        return "**" in (before[-2:], after), not is_remark, not is_given, not is_circumstance

    return max(reversed(values), key=rank)
