"""Bring a reply to one spelling of digits, signs and operations, whatever its script and markup."""

# ruff: noqa: RUF001
import html
import re
import unicodedata

_CHARACTERS = str.maketrans("−–‐‑‒➖٫٬٪∕∗⋅✕✖", "------.,%/*·××", '`"“”„«»「」\r\N{VARIATION SELECTOR-16}')
_PARTS = {"hal(?:f|ves)": 2, "thirds?": 3, "fourths?": 4, "fifths?": 5, "sixths": 6, "sevenths": 7, "eighths?": 8}
_PARTS |= {"ninths": 9, "tenths?": 10, "twelfths": 12, "hundredths": 100, r"(?<=\d 1 )quarter": 4}
_OPERAND = r"(?=[ *]{0,3}(?:[$€£(√π]|\\[$(a-z]|\.?\d|pi\b|sqrt))"
_AFTER = r" (?:(?<=[\d)π] )|(?<=\bpi ))"
_OPERATIONS = {"plus": " + ", "times|multiplied by|倍|乘以?": " * ", "divided by|除以": " / ", "point": "."}
_OPERATIONS |= {"to the power(?: of)?": "^", "или|ou|oder|或者?|还是|または|또는|أو": " or "}
_SCRIPTS = [
    ("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+", r"^{\g<0>}"),
    ("[₀-₉]+", r"_{\g<0>}"),
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
    ("[。।؟]", ".\n"),
    (r"，(?!(?<=\d，)\d{3}(?!\d))|[、،]", ", "),
    ("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+", r" \g<0> "),  # these put no space beside a number
]
_MARKUP = [
    (r"</?(?:b|strong)>|__|(?<![\w}\\)])_(?=\S)|(?<=\S)_(?![\w{\\(])", "**"),
    (r"</?(?:i|em|u|p|br ?/?|code|mark|span|div|h\d)>|(?m:^> )|\x1b\[[\d;]{0,20}m", ""),
    (r"(?:\\\.?|\b)boxed ?(?=\{)|\\box(?=\{)", r"\\boxed"),  # as a diffusion model damages a box
    (r"\\boxed\{\s*\}", ""),
]
WORDS = [  # in order, since some build on others. Only words that stand beside a value are touched.
    (r" (?:(?<=\S ) +|(?<=\d )and (?=\d+/\d))", " "),
    (r"<sup>([^<]{1,20})</sup>", r"^{\1}"),
    (r" (?<=\d )and (?:a|one)[ -](?=half|third|fourth|fifth|eighth|tenth|quarter)", " 1 "),
    *((rf"[ -](?<=\d.){part}\b(?!-| grade)", f"/{size}") for part, size in _PARTS.items()),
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
    *((rf"{_AFTER}{word}\b", power) for word, power in (("squared", "^2"), ("cubed", "^3"))),
    *((rf"{_AFTER}(?:{words}) (?=-?[\d(√π]|pi\b|sqrt)", sign) for words, sign in _OPERATIONS.items()),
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


def respelled(text: str, rules: list[tuple[str, str]] = _MARKUP + WORDS) -> str:
    """Respell text, so that "negative ３½ 🎉" becomes "-3 1/2 "."""
    text = re.sub(r"&[a-z]+;", lambda entity: html.unescape(entity[0]), text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", rewritten(text, _SCRIPTS)).replace("\N{FRACTION SLASH}", "/")
    return rewritten(re.sub(r"[^\n\x1b -~]", _plain, text.translate(_CHARACTERS)), rules)


def rewritten(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _plain(character: re.Match[str]) -> str:
    kind = unicodedata.category(character[0])
    if kind in ("Zs", "Cc", "So") and character[0] != "°":  # emoji are of the kind So
        return " "
    return "" if kind in ("Cf", "Me", "Sk") else str(unicodedata.decimal(character[0], character[0]))
