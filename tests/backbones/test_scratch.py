import pytest
import torch
from transformers import AutoModel

from anchordlm.backbones import scratch
from anchordlm.backbones.settings import Size


@pytest.mark.parametrize(("window", "layers", "reach"), [(2, 2, [4, 5, 6, 7, 8]), (None, 2, None), (2, 1, None)])
def test_a_window_limits_what_the_first_of_several_layers_sees(window, layers, reach):
    size = Size(layers=layers, window=window)
    torch.manual_seed(0)
    model = AutoModel.from_config(scratch.backbone_config(size, scratch.train_tokenizer(["a b"], size))).eval()
    ids = torch.arange(10, 22).repeat(2, 1)
    ids[1, 6] = 30
    states = model(ids, output_hidden_states=True).hidden_states
    changed = [(layer[0] != layer[1]).any(1).nonzero().flatten().tolist() for layer in states]
    assert changed[1] == (reach or list(range(12)))
    assert changed[-1] == list(range(12))
