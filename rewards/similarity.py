from anchordlm.rewards.verifiers import Needle as Needle  # noqa  # MOVED
from anchordlm.rewards.verifiers import NextLine as NextLine  # noqa  # MOVED
from anchordlm.rewards.verifiers import bleu as bleu  # noqa  # MOVED
from anchordlm.rewards.verifiers import comment_mark as comment_mark  # noqa  # MOVED
from anchordlm.rewards.verifiers import edit_similarity as edit_similarity  # noqa  # MOVED
