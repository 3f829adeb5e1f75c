import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from anchordlm.training.loop import Muon, orthogonalise


def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values():
    for shape in [(8, 24), (24, 8)]:
        matrix = 50 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        core = left.T @ orthogonalise(matrix) @ right.T
        torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
        assert 0.6 < core.diag().min() <= core.diag().max() < 1.25


def test_a_stack_is_orthogonalised_matrix_by_matrix():
    stack = torch.randn(3, 9, 4, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 9, 99]).view(3, 1, 1)
    torch.testing.assert_close(orthogonalise(stack), torch.stack(list(map(orthogonalise, stack))))


def tiny(kind):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, vocab_size=9, intermediate_size=8, **shape))


@pytest.mark.parametrize(("kind", "matrices"), [("gpt2", 4), ("llama", 7), ("mixtral", 7)])
def test_every_hidden_matrix_gets_muon_whatever_its_layers_class(kind, matrices):
    assert len(Muon(tiny(kind), 0.1, (0.9, 0.9)).param_groups[0]["params"]) == matrices


def test_a_run_that_began_with_adamw_on_gpt2s_layers_resumes():
    model = tiny("gpt2")
    begun = torch.optim.AdamW([{"params": []}, {"params": list(model.parameters())}])
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    begun.step()
    (resumed := Muon(model, 0.1, (0.9, 0.9))).load_state_dict(begun.state_dict())
    resumed.step()
    assert {state["step"].item() for state in resumed.state.values()} == {2}
