import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head

from anchordlm.training.shared_prompts import shared_prompts

PROMPTS = [[5, 6, 7, 8, 9], [10, 11], [5, 6, 7, 8, 9], [12], [10, 11], [5, 6, 7, 8, 9]]
IDS = torch.tensor([[0] * (5 - len(prompt)) + prompt for prompt in PROMPTS])


@pytest.fixture(params=[("llama", True), ("gpt2", True), ("gpt2", False)])
def model(request, model_folder):
    kind, has_lora = request.param
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(model_folder(kind))
    add_fused_lm_head(model)
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    return (get_peft_model(model, lora) if has_lora else model).eval()


def count_tokens(model):
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    return fed


def test_scores_and_gradients_are_those_of_each_row_alone(model):
    written, weights = torch.randint(5, 40, (6, 3)), torch.randn(6, 3)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    alone = torch.stack(
        [
            model(torch.tensor([prompt + row.tolist()])).logits[0, -4:-1].log_softmax(-1)[range(3), row]
            for prompt, row in zip(PROMPTS, written, strict=True)
        ]
    )
    ids, fed = torch.cat([IDS, written], 1), count_tokens(model)
    labels = torch.cat([torch.full_like(IDS, -100), written], 1)
    with shared_prompts(model, None):
        ours = model(input_ids=ids, attention_mask=ids.bool().long(), labels=labels, fused_lm_head=True).log_probs
    assert fed == [3 * 4, 6 * 4]
    torch.testing.assert_close(ours[:, -3:], alone)
    gradients = [torch.autograd.grad((scores * weights).sum(), trained) for scores in (ours[:, -3:], alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("ids", "prompts"), [(IDS, 3), (IDS[[0] * 6], 1)], ids=["padded", "not padded"])
def test_samples_are_the_same(model, ids, prompts):
    def sample():
        torch.manual_seed(1)
        return model.generate(input_ids=ids, attention_mask=ids.bool().long(), do_sample=True, max_new_tokens=4)

    plain, fed = sample(), count_tokens(model)
    with shared_prompts(model):
        assert torch.equal(sample(), plain)
    assert fed[:2] == [prompts * 4, 6]
