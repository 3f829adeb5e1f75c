from anchordlm.envs.decontamination import LeakFinder as LeakFinder  # noqa  # MOVED
from anchordlm.envs.decontamination import excerpts as excerpts  # noqa  # MOVED
from anchordlm.envs.decontamination import normalized as normalized  # noqa  # MOVED
from anchordlm.envs.decontamination import training_texts as own_texts  # noqa  # MOVED
from anchordlm.envs.decontamination import text_variants as readings  # noqa  # MOVED
