from anchordlm.backbones.spec import BackboneSpec as Description  # noqa  # MOVED
from anchordlm.backbones.spec import base_model as base_model  # noqa  # MOVED
from anchordlm.backbones.spec import describe as describe  # noqa  # MOVED
from anchordlm.backbones.spec import describe_scratch as describe_scratch  # noqa  # MOVED
