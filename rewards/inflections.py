"""The inflected forms of an English word, by the spelling rules and a table of common irregular words.

No part of speech is known, so every word gets the forms of both a noun and a verb.
"""

import re
from functools import lru_cache

# A verb, then its past tense, and its past participle if that differs.
_IRREGULAR_VERBS = """
arise arose arisen, awake awoke awoken, be was were been, bear bore borne born, beat beaten, become became,
begin began begun, bend bent, bind bound, bite bit bitten, bleed bled, blow blew blown, break broke broken, breed bred,
bring brought, build built, burn burnt, buy bought, catch caught, choose chose chosen, cling clung, come came,
creep crept, deal dealt, dig dug, dive dove, do did done, draw drew drawn, dream dreamt, drink drank drunk,
drive drove driven, eat ate eaten, fall fell fallen, feed fed, feel felt, fight fought, find found, flee fled,
fling flung, fly flew flown, forget forgot forgotten, forgive forgave forgiven, freeze froze frozen, get got gotten,
give gave given, go went gone, grind ground, grow grew grown, hang hung, have had, hear heard, hide hid hidden,
hold held, keep kept, kneel knelt, know knew known, lay laid, lead led, leap leapt, learn learnt, leave left, lend lent,
lie lay lain, light lit, lose lost, make made, mean meant, meet met, mow mown, pay paid, ride rode ridden,
ring rang rung, rise rose risen, run ran, say said, see saw seen, seek sought, sell sold, send sent, sew sewn,
shake shook shaken, shine shone, shoot shot, show shown, shrink shrank shrunk, sing sang sung, sink sank sunk, sit sat,
sleep slept, slide slid, sling slung, speak spoke spoken, speed sped, spend spent, spin spun, spit spat,
spring sprang sprung, stand stood, steal stole stolen, stick stuck, sting stung, strike struck, string strung,
swear swore sworn, sweep swept, swim swam swum, swing swung, take took taken, teach taught, tear tore torn, tell told,
think thought, throw threw thrown, understand understood, wake woke woken, wear wore worn, weave wove woven, weep wept,
win won, wind wound, write wrote written
"""
# A word, then its plural or its other forms in the present tense.
_IRREGULAR_PRESENTS = """
be is are am, cactus cacti, calf calves, child children, foot feet, goose geese, half halves, have has, hoof hooves,
knife knives, leaf leaves, life lives, loaf loaves, mouse mice, ox oxen, person people, scarf scarves, shelf shelves,
thief thieves, tooth teeth, wife wives, wolf wolves
"""
_PASTS, _PRESENTS = (
    {word: forms for word, *forms in map(str.split, table.split(","))}
    for table in (_IRREGULAR_VERBS, _IRREGULAR_PRESENTS)
)


@lru_cache(maxsize=4096)
def inflections(word: str) -> dict[str, str]:
    """Return each form of a word, the word itself first, with its name: "base", "s", "ing" or "past"."""
    plurals = [*_PRESENTS.get(word, ()), *_with_s(word)]
    pasts = [*_PASTS.get(word, ()), *(f"{stem}ed" for stem in _stems(word, "ed"))]
    forms = {word: "base"}
    for ending, spellings in (("s", plurals), ("ing", [f"{stem}ing" for stem in _stems(word, "ing")]), ("past", pasts)):
        for spelling in spellings:
            forms.setdefault(spelling, ending)
    return forms


def _with_s(word: str) -> list[str]:
    if re.search(r"[^aeiou]y$", word):
        return [f"{word[:-1]}ies"]
    if re.search(r"(s|x|z|sh)$", word):
        return [f"{word}es"]
    if re.search(r"(ch|[^aeiou]o)$", word):  # benches and stomachs, tomatoes and photos
        return [f"{word}es", f"{word}s"]
    return [f"{word[:-3]}men", f"{word}s"] if word.endswith("man") else [f"{word}s"]


def _stems(word: str, ending: str) -> list[str]:
    """Return how a word may be spelled before -ed or -ing."""
    if ending == "ed" and re.search(r"[^aeiou]y$", word):
        return [f"{word[:-1]}i"]
    if ending == "ing" and word.endswith("ie"):
        return [f"{word[:-2]}y"]
    if word.endswith("e"):
        return [word] if ending == "ing" and re.search(r"(^b|[eoy])e$", word) else [word[:-1]]
    if not re.search(r"(^|qu|[^aeiou])[aeiou][^aeiouwxy]$", word):
        return [word]
    # One syllable doubles its last letter, so "caring" is no form of "car". With more, that depends on the stress.
    is_one_syllable = len(re.findall(r"[aeiou]+", word)) == 1
    return [word + word[-1]] if is_one_syllable else [word, word + word[-1]]
