from anchordlm.causal_lm.local import cache_keyword as cache_keyword  # MOVED
from anchordlm.causal_lm.local import causal_lm_dtype as causal_lm_dtype  # MOVED
from anchordlm.causal_lm.local import describe_causal_lm as describe_causal_lm  # MOVED
from anchordlm.causal_lm.local import has_full_attention as has_full_attention  # MOVED
from anchordlm.causal_lm.local import load_causal_lm as load_causal_lm  # MOVED
from anchordlm.causal_lm.local import positions_in as positions_in  # MOVED
from anchordlm.causal_lm.local import takes as takes  # MOVED
from anchordlm.causal_lm.local import unwrapped as unwrapped  # MOVED
