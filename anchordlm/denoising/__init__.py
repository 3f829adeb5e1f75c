"""The sampler, and the noise processes that it runs."""

from anchordlm.backbones.codec import Codec
from anchordlm.denoising.diffusion import Diffusion
from anchordlm.denoising.masked import MaskedDiffusion
from anchordlm.denoising.uniform import UniformDiffusion
from anchordlm.utils.plugins import find_class

_BUILT_IN: dict[str, type[Diffusion]] = {"masked": MaskedDiffusion, "uniform": UniformDiffusion}


def diffusion_of(codec: Codec) -> Diffusion:
    """Return the noise process of the backbone that has this codec. No weights are needed."""
    return find_class(codec.diffusion, _BUILT_IN, Diffusion, "noise process")(codec)  # type: ignore[type-abstract]
