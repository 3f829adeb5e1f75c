from anchordlm.evaluation.arms import Choice as Choice  # noqa  # MOVED
from anchordlm.evaluation.arms import with_choice as with_choice  # noqa  # MOVED
from anchordlm.core.decoding import Decoding


# TEMPORARY: use diffusion_of(codec).decodings_to_try()
def other_decodings(decoding: Decoding, predicts_weights: bool = False) -> list[Choice]:
    """List the changes to a decoding that may do better at the same steps."""
    if decoding.entropy_bound:
        temperatures = ({"temperature": 0.0}, {"temperature": 0.3, "final_temperature": 0.1})
        return [{"entropy_bound": bound} | change for bound in (0.1, 0.5, 2.0, 8.0) for change in temperatures]
    orders = ["confidence", "anchors", "anchor_weights"] if predicts_weights else ["confidence", "anchors"]
    even = [{"schedule": "even", "order": order} for order in (*orders, "margin", "left_to_right")]
    adaptive = [{"schedule": "adaptive", "order": order, "threshold": at} for at in (0.95, 0.8) for order in orders]
    adaptive += [{"schedule": "adaptive", "order": "uncertain_anchors", "threshold": at} for at in (0.95, 0.8)]
    return [changes | {"temperature": 0.0} for changes in even + adaptive]
