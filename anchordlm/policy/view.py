from anchordlm.policy.candidates import PromptView as PromptView  # MOVED
from anchordlm.policy.proposals import Candidate as Candidate  # MOVED
