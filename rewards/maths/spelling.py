"""Bring a reply to one spelling of digits, signs and operations, whatever its script and markup."""

# ruff: noqa: RUF001
import re
import unicodedata
from functools import lru_cache

_DASHES = "−–‐‑‒﹣"
_CHARACTERS = dict.fromkeys(_DASHES, "-") | {
    **dict.fromkeys("。।。؟", ".\n"),
    **dict.fromkeys("，、،", ", "),
    **{"٫": ".", "٬": ",", "٪": "%", "⁄": "/", "∕": "/", "∗": "*", "⋅": "·", "✕": "×", "✖": "×", "➖": "-"},
    **{"℃": "°C", "℉": "°F", "\r": ""},
    **dict.fromkeys('`"“”„«»「」', ""),
}
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts that put no space beside a number
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ", "0123456789-+n")
_LOWERED = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_PARTS = {"hal(?:f|ves)": 2, "thirds?": 3, "fourths?": 4, "fifths?": 5, "sixths": 6, "sevenths": 7, "eighths?": 8}
_PARTS |= {"ninths": 9, "tenths?": 10, "twelfths": 12, "hundredths": 100}
_OPERAND = r"(?=[ *]{0,3}(?:[$€£(√π]|\\[$(a-z]|\.?\d|pi\b|sqrt))"
_AFTER = r"(?:(?<=[\d)π])|(?<=\bpi)) ?"
# In order, since some build on others. Only words that stand beside a value are touched.
_REWRITES = [
    # Markup
    (r"</?(?:b|strong)>|__|(?<![\w}\\)])_(?=\S)|(?<=\S)_(?![\w{\\(])", "**"),
    (r"</?(?:i|em|u|p|br ?/?|code|mark|span|div|h\d)>|(?m:^> )", ""),
    (r"<sup>([^<]{1,20})</sup>", r"^{\1}"),
    (r"&minus;", "-"),
    (r"(?<=\S)  +", " "),
    (r"(?<![^\s(*{$])—(?=[$\d])", "-"),
    # Boxes that a diffusion model has damaged
    (r"(?:\\\.?|\b)boxed ?(?=\{)|\\box(?=\{)", r"\\boxed"),
    (r"\\boxed\{\s*\}", ""),
    # Fractions
    (r"(?<=\d)\b and (?:a|one)[ -](?=half|third|fourth|fifth|eighth|tenth)", " 1 "),
    (r"(?<=\d) and (?:a|one)[ -]quarter\b", " 1/4"),
    (r"(?<=\d) and (?=\d+/\d)", " "),
    *((rf"(?<=\d)[ -]{part}\b(?!-| grade)", f"/{size}") for part, size in _PARTS.items()),
    (rf"(?i)\bhalf of {_OPERAND}", "1/2*"),
    (r"(?<=\d) (?:个?半|с половиной\b|y medi[oa]\b|et demie?\b|e mezz[oa]\b)", " 1/2 "),
    (r"(?<=\d) point (?=\d)", "."),
    (r"百分之 ?([\d.]{1,30})", r"\1%"),
    (r"(?<!\d)(\d{1,30}) ?分[之の] ?(\d+)", r"\2/\1"),
    # Signs and operations
    (rf"(?i)(?:\b(?:plus or minus|positive or negative) ){_OPERAND}", "±"),
    (
        rf"(?i)(?:\b(?:negative|minus|menos|moins|meno|минус|سالب|ऋण) |(?:负|負|零下|マイナス|마이너스) ?){_OPERAND}",
        "-",
    ),
    (r"(?<![\d.-])([\d.]{1,30})((?: ?°[CF]?| degrees?(?: [CF]\w*)?)?) below zero", r"-\1\2"),
    (r"-\*\*(?=[$\d])", "**-"),
    (r"(?:(?<== )|(?<=\bis ))- (?=\$?\d)", "-"),
    (r"(?<=\() (?=\d)|(?<=\d) (?=\)|\*[\d(])|(?<=[ (]\d\*) (?=\d)", ""),
    (r"(?i)\b(?:(?:math|np|numpy)\.)?sqrt\b", "sqrt"),
    (rf"(?i)(?:\b(?:the )?square root of |(?<=\d )root |(?:倍 ?)?根号 ?|ルート ?){_OPERAND}", "√"),
    (rf"(?i)\b(?:the )?cube root of {_OPERAND}", "∛"),
    (rf"{_AFTER}squared\b", "^2"),
    (rf"{_AFTER}cubed\b", "^3"),
    (rf"{_AFTER}to the power(?: of)? {_OPERAND}", "^"),
    (rf"{_AFTER}plus (?=-?[\d(√π]|pi\b)", " + "),
    (rf"{_AFTER}(?:times|multiplied by|倍|乘以?) (?=-?[\d(√π]|pi\b|sqrt)", " * "),
    (rf"{_AFTER}(?:divided by|除以) (?=-?[\d(√π]|pi\b|sqrt)", " / "),
    # Scales
    (r"(?<=\d) ?[亿億억]", " hundred million "),
    (r"(?<=\d) ?(?:百[万萬]|(?:млн|миллион\w*|Million(?:en)?|mill[oó]n(?:es)?|milh(?:ão|ões))\b)", " million "),
    (r"(?<=\d) ?百(?!分)", " hundred "),
    (r"(?<=\d) ?[万萬만]", " myriad "),
    (r"(?<=\d) ?(?:千(?![米克瓦卡])|(?:тыс\w*|Tausend|mil|mille)\b)", " thousand "),
    (r"(?<=\d) myriad +(\d) thousand ", r"\g<1>000 "),
    (r"(?<=\d) ?(?:или|ou|oder|或者?|还是|または|또는|أو) ?(?=-?\d)", " or "),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def respelled(text: str) -> str:
    """So "negative ３½ 🎉" becomes "-3 1/2 "."""
    text = re.sub(r"\x1b\[[\d;]{0,20}m", "", text).replace("&nbsp;", " ")  # a terminal's colours
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+", lambda run: f"^{{{run[0].translate(_RAISED)}}}", text)
        text = re.sub("[₀-₉]+", lambda run: f"_{{{run[0].translate(_LOWERED)}}}", text)
        text = re.sub(r"(?<=\d)，(?=\d{3}(?!\d))", ",", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
        text = re.sub(f"[{_UNSPACED}]+", lambda run: f" {run[0]} ", text)
    text = re.sub(r"[^\n !#-_a-~]", lambda match: _plain(match[0]), text)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text


@lru_cache(maxsize=8192)
def _plain(character: str) -> str:
    kind = unicodedata.category(character)
    if character in _CHARACTERS:
        return _CHARACTERS[character]
    if kind == "Nd":
        return str(unicodedata.digit(character))
    if kind in ("Cf", "Me", "Sk") or character == "\N{VARIATION SELECTOR-16}":
        return ""
    if kind in ("Zs", "Cc") or (kind == "So" and character != "°"):  # emoji are of the kind So
        return " "
    if unicodedata.decomposition(character).startswith(("<wide>", "<fraction>", "<font>", "<small>")):
        return unicodedata.normalize("NFKC", character).replace("⁄", "/")
    return character
