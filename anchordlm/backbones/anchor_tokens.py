"""The tokens that carry a text's structure: keywords and identifiers in code, and content words in prose.

One rule serves both, so the sampler needn't know which it is writing. A token counts if it spells a word or a part of
one, unless that is a function word of English which is no keyword in code.
"""

from anchordlm.backbones.codec import Codec

_FUNCTION_WORDS = """a an the this that these those it its he him his she her they them their we us our you your me my
am are was were be been being has have had does did will would shall should can could may might must of to on at by into
onto than but so nor also too very there here which who whom whose what"""


def anchor_tokens(codec: Codec) -> list[bool]:
    """For each token of the vocabulary. Special tokens spell nothing, so an end token is never one."""
    ids = [[token] for token in range(len(codec.tokenizer))]
    words = codec.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    skipped = set(_FUNCTION_WORDS.split())
    return [word.strip().isidentifier() and word.strip().lower() not in skipped for word in words]
