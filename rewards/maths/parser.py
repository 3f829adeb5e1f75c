"""Normalize the spelling of an answer, and parse it into a tree of typed parts. Formulas are left to math-verify."""

# ruff: noqa: RUF001

import html
import math
import re
import unicodedata
from fractions import Fraction
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

# One spelling of digits, signs and operations, whatever the script and the markup. A rule is a pattern and its
# replacement.
_CHARACTERS = str.maketrans("−–‐‑‒➖٫٬٪∕∗⋅✕✖", "------.,%/*·××", '`"“”„«»「」\r\N{VARIATION SELECTOR-16}')
_DENOMINATORS = {"hal(?:f|ves)": 2, "thirds?": 3, "fourths?": 4, "fifths?": 5, "sixths": 6, "sevenths": 7}
_DENOMINATORS |= {"eighths?": 8, "ninths": 9, "tenths?": 10, "twelfths": 12, "hundredths": 100}
_DENOMINATORS |= {r"(?<=\d 1 )quarter": 4}
_OPERAND = r"(?=[ *]{0,3}(?:[$€£(√π]|\\[$(a-z]|\.?\d|pi\b|sqrt))"
_AFTER_NUMBER = r" (?:(?<=[\d)π] )|(?<=\bpi ))"
_OPERATIONS = {"plus": " + ", "times|multiplied by|倍|乘以?": " * ", "divided by|除以": " / ", "point": "."}
_OPERATIONS |= {"to the power(?: of)?": "^", "или|ou|oder|或者?|还是|または|또는|أو": " or "}
_SCRIPT_RULES = [
    ("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+", r"^{\g<0>}"),
    ("[₀-₉]+", r"_{\g<0>}"),
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
    ("[。।؟]", ".\n"),
    (r"，(?!(?<=\d，)\d{3}(?!\d))|[、،]", ", "),
    ("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+", r" \g<0> "),  # these put no space beside a number
]
_MARKUP_RULES = [
    (r"</?(?:b|strong)>|__|(?<![\w}\\)])_(?=\S)|(?<=\S)_(?![\w{\\(])", "**"),
    (r"</?(?:i|em|u|p|br ?/?|code|mark|span|div|h\d)>|(?m:^> )|\x1b\[[\d;]{0,20}m", ""),
    (r"(?:\\\.?|\b)boxed ?(?=\{)|\\box(?=\{)", r"\\boxed"),  # as a diffusion model damages a box
    (r"\\boxed\{\s*\}", ""),
]
_WORD_RULES = [  # in order, since some build on others. Only words that stand beside a value are touched.
    (r" (?:(?<=\S ) +|(?<=\d )and (?=\d+/\d))", " "),
    (r"<sup>([^<]{1,20})</sup>", r"^{\1}"),
    (r" (?<=\d )and (?:a|one)[ -](?=half|third|fourth|fifth|eighth|tenth|quarter)", " 1 "),
    *((rf"[ -](?<=\d.){part}\b(?!-| grade)", f"/{size}") for part, size in _DENOMINATORS.items()),
    (r" (?<=\d )(?:个?半|с половиной\b|y medi[oa]\b|et demie?\b|e mezz[oa]\b)", " 1/2 "),
    (r"(?<!\d)(\d{1,30}) ?分[之の] ?(\d+)", r"\2/\1"),
    (rf"(?i)\b(?:plus or minus|positive or negative) {_OPERAND}", "±"),
    (rf"(?i)(?:\b(?:negative|minus|menos|moins|meno|минус|سالب|ऋण)|负|負|零下|マイナス|마이너스) {_OPERAND}", "-"),
    (r"(?<![\d.-])([\d.]{1,30})((?: ?°[CF]?| degrees?(?: [CF]\w*)?)?) below zero", r"-\1\2"),
    (r"(?:- (?<== - )|- (?<=\bis - )|—(?<![^\s(*{$]—)|-\*\*)(?=\$?\d)", "-"),
    (r"(?<=\() (?=\d)|(?<=\d) (?=\)|\*[\d(])|(?<=[ (]\d\*) (?=\d)", ""),
    (r"(?i)\b(?:(?:math|np|numpy)\.)?sqrt\b", "sqrt"),
    (rf"(?i)(?:\b(?:the )?square root of |(?<=\d )root |(?:倍 ?)?根号 ?|ルート ?){_OPERAND}", "√"),
    (rf"(?i)\b(?:the )?cube root of {_OPERAND}", "∛"),
    *((rf"{_AFTER_NUMBER}{word}\b", power) for word, power in (("squared", "^2"), ("cubed", "^3"))),
    *((rf"{_AFTER_NUMBER}(?:{words}) (?=-?[\d(√π]|pi\b|sqrt)", sign) for words, sign in _OPERATIONS.items()),
    (r"(?<=\d) ?[亿億억]", " hundred million "),
    (r"(?<=\d) ?(?:百[万萬]|(?:млн|миллион\w*|Million(?:en)?|mill[oó]n(?:es)?|milh(?:ão|ões))\b)", " million "),
    (r"(?<=\d) ?百(?!分)", " hundred "),
    (r"(?<=\d) ?[万萬만]", " myriad "),
    (r"(?<=\d) ?(?:千(?![米克瓦卡])|(?:тыс\w*|Tausend|mil|mille)\b)", " thousand "),
    (r" (?<=\d )myriad +(\d) thousand ", r"\g<1>000 "),
    (r" (?<=\d )o['’]clock", ":00"),
    (r"(:\d\d) (?:in the morning|midnight)", r"\1 am"),
    (r"(:\d\d) (?:in the afternoon|in the evening|at night|noon)", r"\1 pm"),
]

# Units, numbers, variables and names
FUNCTIONS = r"sqrt|cbrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|abs"
BRACED = r"\{(" + reduce(lambda inner, _: rf"(?:\\.|[^{{}}\\]|\{{{inner}\}})*+", range(11), "") + r")\}"  # 11 deep
FOREIGN_LETTER = r"[^\W\d_A-Za-z\u0370-\u03ff]"  # Greek letters are maths
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "myriad": 10**4, "lakh": 10**5, "crore": 10**7}
SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNIT_SPELLINGS = """%|percent °|deg|degree c|celsius f|fahrenheit dollar cent mm|millimet(?:er|re) cm|centimet(?:er|re)
    m|met(?:er|re) km|kilomet(?:er|re) inch|inches ft|foot|feet yd|yard mi|mile mg|milligram g|gram kg|kilogram oz|ounce
    lb|pound ml|millilit(?:er|re) l|lit(?:er|re) s|sec|second min|minute h|hr|hour day week month yr|year am pm"""
MEASURE = rf"(?=[a-z]{{2}})(?:{'|'.join(_UNIT_SPELLINGS.split())})s?(?![A-Za-z])"
_SYMBOL_AHEAD = rf" ?(?:[~%°]|{MEASURE}|m/s|[a-z]?{FOREIGN_LETTER})| \((?:[A-Za-z][A-Za-z&]|[A-Z]-|[mgl%]?\))"
_WORD_AHEAD = r" (?:in|sq|of|an?)\b|[ /-][ -]?(?:[A-Za-z][A-Za-z-]{2}|[a-z][A-Z]|[A-Z][a-z])"
_SCALE = rf"(?P<scale>(?i:[ (-]*(?:{'|'.join(SCALES)})s?\b)*+)"
_UNIT_TEXT = r"(?P<unit>(?:[^\W\d_]|[\u0900-\u0e7f ~%°./,'&()·-]|\\cdot|\^\{-?\d\})*)"  # with Indic vowel signs
_UNIT = re.compile(rf"(?:(?<=[\d}})!])|(?<=pi))(?={_SYMBOL_AHEAD}|{_WORD_AHEAD}){_SCALE}{_UNIT_TEXT}$")
_NOT_A_UNIT = r"(?<!\()\b(?:or|plus|minus|factorial|doubled|hal(?:f|ved)|third|quarter|(?:than|times|and) \w)(?![\w-])"
_DECIMAL = r"(?P<decimal>\d+\.?\d*|\.\d+)(?: ?(?:\\times|x) ?10\^\{(?P<exponent>[-+]?\d{1,3})\})?"
_FRACTION = r"(?:\\frac\{|(?=\d+ ?/))(?P<top>-?\d+)(?: ?/ ?|\}\{)(?P<bottom>0*[1-9]\d*)\}?"
_PLAIN_NUMBER = re.compile(rf"(?P<sign>[-+]?) ?(?:{_DECIMAL}|(?:(?P<whole>\d+)(?: | ?(?=\\)))?{_FRACTION})")
_LATIN = r"(?<![\\A-Za-z~])(?!x [\d(]|a [a-z]{3})(?:[a-df-zA-Z]|[a-z]{2}(?= ?[-+^]|$))"
VARIABLE = re.compile(rf"(?:{_LATIN}|[α-ορ-ω]|\\(?:alpha|beta|gamma|theta|lambda|mu|phi|omega))(?![A-Za-z])(?:_\d)?")
_WORDS_AND_INDICES = r"(?:[^\W\d]|[\\ '{}:]|(?<=[_{A-Z])\d+|\^\{-1)*+"
_OPERATION = rf".*\\(?:frac|cdot|times|div|pi|{FUNCTIONS})|[a-ce-z][a-z]$|([a-z])\(\1"  # as in xy and x(x + 1)
NAME = re.compile(rf"(?!{_OPERATION}){_WORDS_AND_INDICES}(?:[(\[][^()]*[)\]])?|\\(?:lim|int|sum|frac\{{d).*")

# One spelling of LaTeX
_COMMANDS = {"pi": r"π|(?<![\\A-Za-z])pi", "infty": "∞|infinity", "sqrt": "√", "sqrt[3]": "∛|cbrt", "pm": r"±|\+/-"}
_COMMANDS |= {"le": r"≤|<=|\\leq(?:slant)?", "ge": r"≥|>=|\\geq(?:slant)?", "ne": r"≠|!= |\\neq", "approx": "≈"}
_COMMANDS |= {"in": "∈", "cup": r"∪|(?<=[)\]]) ?U", "times": r"×|(?:\\cdot|[*·])(?= ?10\^)"}
_SIGNS = {"lt": "<", "gt": ">", "lor|vee": " or ", "land|wedge": " and ", "lbrace": r"\\{", "rbrace": r"\\}"}
_STYLE = r"\\(?:(?:textcolor|colorbox)\S*?\}|(?:text|math|bold)(?!bb)\w*|mbox|bm|pmb|emph|underline|operatorname) ?"
_LATEX_RULES: list[tuple[str, Any]] = [
    # Spacing and styling
    (r"(?<=[\w)}])\*\*(?=[-\d(])", "^"),
    (r"(?<!\\)\\[()\[\]]|\\?\$|[€£¥₹¢]|\*\*|\\(?:left|right|middle|[Bb]igg?[lr]?)(?![a-z])\.?", ""),
    (r"\\(?:displaystyle|small|[Ll]arge|LARGE|[Hh]uge|bf|rm|it)(?![a-z])|\\(?:color|hspace|phantom)\{[^{}]*\}", ""),
    (r"(?<=\d)(?<!\b0)(?:\{,\}|,\\! ?|\\[, ]|[ '])(?=\d{3}(?![\d/]))", ""),  # between thousands
    (r"(?:(?<!\\)\\(?:[,;:! ]|$)|\\q?quad|[~\s])+", " "),
    (r"\{:\}|\\colon|(?<=\d) ?[:∶] ?(?=\d)", ":"),
    (rf"\\[dt]?frac\{{(\\(?:text|mathrm)\{{[^\d{{}}]+\}}|{MEASURE})\}}" + BRACED, r"\1/\2"),
    (r"(?:(?<=[\d})])|(?<=pi)) ?(?=\\(?:text|mathrm|mbox)\{ ?(?![eix]\b|or\b)[A-Za-z]{1,2}\b)", "~"),
    *[(_STYLE + BRACED, r" \1")] * 3,
    *_WORD_RULES,
    # Ordinals and units
    (r"(?<=\d)[~ ]*(?:\^\{? ?)?(?:st|nd|rd|th)\b\}?", ""),
    (r"[~ ]*(?:\{\})?(?:\^ ?\{\\circ\}|\^ ?\\circ|\\degree|°)[~ ]*", "°"),
    (r"(?i)(?<=\d)(?::00)?[~ (]*([ap])\.? ?m\b[.)]*", lambda match: f" {match[1].lower()}m"),
    (r"\\%|\bper cent\b", "%"),
    (r"(?<![a-z])mph\b", " miles per hour"),
    (r"^([-\d.,]+) +(?:\\(?=Omega|mu +[a-zA-Z])|(?=[ghlmsAJKLNVW]\b(?! ?[-+(]| [a-z]\b(?!\^))))", r"\1~"),
    (rf"(\d[~ ]+(?:{MEASURE}|h)) +(?=\d)", r"\1, "),  # 2 hours 30 minutes
    # Equations, sets and matrices
    (r"^.*(?:\\Rightarrow|\\implies|⇒)|^ *[A-Z](?=\([^=]*,[^=]*$)", ""),  # earlier steps, and the P of P(1, 2)
    (r"\^\{?\\prime\}?", "'"),
    (r"(?i)^(?:there (?:is|are)|the \w+ has) (?=no )", ""),
    (r"(?i)\\emptyset|\\varnothing|∅|(?:the )?empty set|no (?:real )?(?:solution|root)s?", r"\\{\\}"),
    (r"\\mathbb ?\{R\} ?-(?= ?\\\{)", r"\\mathbb{R}\\setminus"),
    (r"\\mathbb ?\{R\}|(?i:all real numbers)|(?<=∈ )R|(?<=\\in )R", r"(-\\infty,\\infty)"),
    (r"\\begin\{(?:[pb]?matrix|array\}\{\w+)\}(.*?)(?:\\\\ ?)?\\end\{\w+\}|\\langle(.*?)\\rangle", r"((\1\2))"),
    (r"\\\\(?=.*\)\))", ");("),  # a matrix is a tuple of its rows
    # From a calculator's notation to LaTeX
    *((rf"\\(?:{commands})(?![a-z])", sign) for commands, sign in _SIGNS.items()),
    *((f"(?:{spellings})(?![a-z]{{2}})", rf"\\{command} ") for command, spellings in _COMMANDS.items()),
    (r"\b[fgh]\(x\)(?= *(?:[<>]|\\[lg]e\b))", "y"),
    (r"(?<=\d)[eE]([-+]?\d+)", r"\\times10^{\1}"),
    (rf"(?<![\\A-Za-z])({FUNCTIONS})(?![A-Za-z])(?= ?(?:[\d_(\\^]|[a-z]\b))", r"\\\1"),
    *[(r"(\\sqrt(?:\[3\])?|\^) *" + BRACED.replace("{", "(").replace("}", ")"), r"\1{\2}")] * 3,
    (r"(\\sqrt(?:\[3\])?|\^) *(-?\d+(?:\.\d+)?|[a-z]\b)", r"\1{\2}"),
    (r"\\[dtc]?frac ?(?:(\d|\\pi)|\{([^{}]*)\}) ?(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),
    (r"\{,\}", "."),
    (r"\\?\{ *[a-z] *(?:\\in +\(-\\infty,\\infty\) *)?(?:\\mid|\\vert|[|:])([^|]+?)(?:\\\}|\}$)", r"(\1)"),
    (r"(\.\d*)\\overline\{(\d{1,99})\}", r"\1" + r"\2" * 12),  # a recurring decimal, to more digits than are compared
    (r"^ *\{([^{},]*)\} *$| +", r" \1"),
]

_SEPARATORS = {  # from the loosest to the tightest
    "list": r"(?:, ?)?\b(?:or|and)\b|[,;&]",
    "relation": r"[=<>]|\\(?:approx|[lgn]e|in)(?![a-z])",
    "interval": r"\\cup|\\setminus",
    "ratio": r"(?<![a-z]{2}):",
}
_PLAIN_WORDS = re.compile(rf"(?=.*[A-Za-z]{{3}})[A-Za-z '-]+|[Nn]o|[A-Z]{{2}}|(?:{FOREIGN_LETTER}| )+")


def normalize_spelling(text: str, rules: list[tuple[str, str]] = _MARKUP_RULES + _WORD_RULES) -> str:
    """Bring text to one spelling, so that "negative ３½ 🎉" becomes "-3 1/2 "."""
    text = re.sub(r"&[a-z]+;", lambda entity: html.unescape(entity[0]), text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", apply_rules(text, _SCRIPT_RULES)).replace("\N{FRACTION SLASH}", "/")
    return apply_rules(re.sub(r"[^\n\x1b -~]", _plain_character, text.translate(_CHARACTERS)), rules)


def apply_rules(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _plain_character(character: re.Match[str]) -> str:
    kind = unicodedata.category(character[0])
    if kind in ("Zs", "Cc", "So") and character[0] != "°":  # emoji are of the kind So
        return " "
    return "" if kind in ("Cf", "Me", "Sk") else str(unicodedata.decimal(character[0], character[0]))


class Answer(NamedTuple):
    """A parsed answer, or one part of it."""

    kind: str  # list, set, tuple, interval, pair (which may be either), relation, ratio, text or quantity
    text: str
    parts: tuple["Answer", ...] = ()
    signs: tuple[str, ...] = ()  # the separators between the parts, or the brackets around them
    name: str = ""  # the x of x = 5


@lru_cache(maxsize=1024)
def plain_latex(answer: str) -> str:
    """Bring an answer to one spelling of LaTeX, with no styling. A tie, as in 5~m, marks a letter as a unit."""
    return normalize_spelling(answer, _LATEX_RULES).strip().removesuffix(".").strip()


def parse(latex: str) -> Answer:
    """Parse what `plain_latex` returns. Anything with brackets more than 20 deep is taken for one formula."""
    latex = latex.strip()
    depths = list(accumulate(((each in "([{") - (each in ")]}") for each in latex), initial=0))
    outline = "".join("_" if min(depths[at : at + 2]) > 0 else each for at, each in enumerate(latex))
    for kind, separator in _SEPARATORS.items():
        if (cuts := list(re.finditer(separator, outline))) and max(depths) <= 20:
            starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), None]
            parts = tuple(parse(latex[start:end]) for start, end in zip(starts, ends, strict=True))
            return _with_settled_kind(Answer(kind, latex, parts, tuple(cut[0].strip(", ") for cut in cuts)))
    if latex.count(r"\pm") == 1 and not latex.startswith(r"\{"):
        return Answer("list", latex, tuple(parse(latex.replace(r"\pm", sign)) for sign in "+-"))
    if (brackets := re.fullmatch(r"(\\?[(\[{])_*[)\]}]", outline)) and max(depths) <= 20:
        return _bracketed(latex, brackets[1], parse(latex[brackets.end(1) : -1].removesuffix("\\")))
    return Answer("text" if _PLAIN_WORDS.fullmatch(latex) else "quantity", latex)


def _with_settled_kind(answer: Answer) -> Answer:
    """Decide the kind of a node that has separators, from its parts."""
    kind, latex, parts, signs, _ = answer
    if kind == "ratio":  # its parts become the quotients of neighbouring terms
        terms = pairwise(read_quantity(term.text)[0] for term in parts)
        return answer._replace(parts=tuple(Answer("quantity", rf"\frac{{{a}}}{{{b}}}") for a, b in terms))
    if signs == (r"\in",):
        return parts[1]
    if set(signs) <= {"=", r"\approx"}:
        return answer._replace(name=re.sub("[ {}]", "", parts[0].text) if NAME.fullmatch(parts[0].text) else "")
    if kind == "relation":  # an inequality is an interval once it is solved
        unknowns = " ".join(side.text for side in parts if VARIABLE.search(side.text))
        return answer._replace(kind="interval") if VARIABLE.fullmatch(unknowns) else answer
    if len({part.name[:1] for part in parts} - {""}) > 1:  # x = 1, y = 2
        return answer._replace(kind="tuple", parts=tuple(sorted(parts, key=lambda part: part.name)))
    if {part.kind for part in parts if not part.name} == {"interval"} and parts[0].signs != ("[", "]"):
        return answer._replace(kind="interval") if len(set(VARIABLE.findall(latex))) < 2 else answer
    return answer._replace(parts=sum((part.parts if part.kind == "list" else (part,) for part in parts), ()))


def _bracketed(latex: str, opening: str, content: Answer) -> Answer:
    """Decide whether brackets around `content` make a set, a tuple, an interval or a pair, or only group it."""
    parts = content.parts if content.kind == "list" else (content,)
    if "{" in opening:
        return Answer("set", latex, parts if content.text else ())
    if len(parts) < 2:
        return content
    ends: list[Any] = [read_number(part.text) for part in parts]
    is_tuple = len(parts) > 2 or "&" in latex or ");(" in latex or (None not in ends and ends != sorted(set(ends)))
    kind = "pair" if re.fullmatch(r"\((?!.*infty).*\)", latex) else "interval"
    return Answer("tuple" if is_tuple else kind, latex, parts, (opening, latex[-1]))


def read_quantity(latex: str) -> tuple[str, list[str], int]:
    """Return the value, the unit and the scale, such as a million. A numeral's base, as in 52_8, is its unit."""
    if numeral := re.fullmatch(r"(\d[\dA-F]*)_\{?(\d+)\}?", latex):
        return numeral[1], [f"base {numeral[2]}"], 1
    match = _UNIT.search(latex)
    if not match or re.search(_NOT_A_UNIT, match[0].lower()):
        return latex.replace("~", " "), [], 1
    scale = math.prod(size ** match["scale"].lower().count(word) for word, size in SCALES.items())
    return latex[: match.start()].strip(), _read_unit(match["unit"].lower().strip("~ ")), scale


def _read_unit(written: str) -> list[str]:
    """Return each measure with its power, or else a lone word such as "apples". One in brackets is only a label."""
    unit: list[str] = []
    sign, power = 1, 1
    for word, exponent in re.findall(r"([a-z]+|[%°/])(?:\^\{(-?\d))?", re.sub(r"\bin(?=\^|$)", "inch", written)):
        sign = -1 if word in ("per", "/", "a", "an", "each") else sign
        if unit or sign > 0:  # 15 per hour has lost its currency sign
            measures = (each for each in _UNIT_SPELLINGS.split() if re.fullmatch(f"(?:{each})s?", word))
            unit += [f"{measure}^{sign * int(exponent or power)}" for measure in measures]
        power = {"square": 2, "sq": 2, "cubic": 3}.get(word, 1)
    return unit or re.findall(r"^([a-z]+?)s?$", written)


def read_number(latex: str) -> Fraction | None:
    """Return the value of a decimal, a fraction or a mixed number, and None for anything else."""
    if not (match := _PLAIN_NUMBER.fullmatch(latex)):
        return None
    if match["decimal"]:
        return Fraction(f"{match['sign']}{match['decimal']}e{match['exponent'] or 0}")
    size = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    return -size if match["sign"] == "-" else size
