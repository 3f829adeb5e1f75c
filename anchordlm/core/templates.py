from anchordlm.core.anchor_settings import Template as Template  # noqa  # MOVED
from anchordlm.core.anchor_settings import anchors_of as anchors_of  # noqa  # MOVED
