from anchordlm.rewards.maths.extraction import MAX_ANSWER as MAX_ANSWER  # noqa  # MOVED
from anchordlm.rewards.maths.extraction import AnswerSearch as Wanted  # noqa  # MOVED
from anchordlm.rewards.maths.extraction import answer_formats as formats  # noqa  # MOVED
from anchordlm.rewards.maths.extraction import last_stated_answer as last_stated  # noqa  # MOVED
from anchordlm.rewards.maths.extraction import searchable_text as searched  # noqa  # MOVED
