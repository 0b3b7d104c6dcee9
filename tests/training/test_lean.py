"""The chunked loss and the flat batch against each architecture's own forward pass."""

import json

TEXT = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
# Each with whether its loss is chunked, and whether its rows are flat.
MODELS = {
    "llama": (TEXT, True, True),
    "mistral": (TEXT | {"sliding_window": 5}, True, True),
    "gemma2": (TEXT | {"sliding_window": 5, "final_logit_softcapping": 2.0}, True, True),
    "granite": (TEXT | {"logits_scaling": 6.0}, True, True),
    "cohere": (TEXT | {"logit_scale": 0.25}, True, True),
    "mixtral": (TEXT | ROUTED | {"router_aux_loss_coef": 0.5}, True, True),
    "gpt_oss": (TEXT | ROUTED | {"sliding_window": 5}, True, True),
    "gpt2": (TEXT, True, True),
    "mistral3": ({"text_config": TEXT, "vision_config": VISION | {"head_dim": 8}}, True, True),
    # Its convolutions would reach into the row before.
    "lfm2": (TEXT | {"full_attn_idxs": [1]}, True, False),
    # It scales its logits by a setting that we do not know.
    "falcon_h1": (TEXT | {"lm_head_multiplier": 0.5, "mamba_d_ssm": 64, "mamba_n_heads": 4,
                          "mamba_d_state": 8, "mamba_chunk_size": 4}, False, False),
}  # fmt: skip
COMPARE = """
import copy, json, sys, peft, torch, transformers
from gpuready.workers.training import lean, loss, model as models
loss._LOGITS_A_CHUNK = 300 * 7
ids = torch.randint(20, 300, (4, 19), generator=torch.manual_seed(1))
mask = torch.arange(19) < torch.tensor([9, 19, 2, 13])[:, None]
labels = ids.masked_fill(~mask | (ids % 3 == 0), -100)

def step(model, targets):
    torch.manual_seed(2)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = peft.get_peft_model(model, config).train()
    value = tuned(ids, mask.long(), labels=labels, num_items_in_batch=50).loss
    (3 * value).backward()
    gradients = [p.grad.flatten() for p in tuned.parameters() if p.grad is not None]
    return value.detach(), torch.cat(gradients)

for name, settings in json.load(sys.stdin).items():
    quiet = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0) if name == "gpt2" else {}
    transformers.AutoConfig.for_model(name, **settings, **quiet).save_pretrained(sys.argv[1])
    job = {"folder": sys.argv[1], "trust_remote_code": False, "attention": None}
    shortcuts, errors = lean.find_shortcuts(job), []
    plain = models.build(job, models.read_config(job), "cpu")
    for targets in (["q_proj", "c_attn"], ["v_proj", "c_attn", "lm_head"]):
        ours = copy.deepcopy(plain)
        lean.take_shortcuts(ours, shortcuts)
        pairs = zip(step(copy.deepcopy(plain), targets), step(ours, targets))
        errors += [float((own - other).norm() / own.norm()) for own, other in pairs]
    print(json.dumps([name, *shortcuts, max(errors)]))
"""


DROPOUT = """
import torch
from gpuready.workers.training.dropout import project_with_dropout
def seeded(inputs, weight):
    torch.manual_seed(0)
    layer = type("Layer", (), {"training": True, "weight": weight})
    return project_with_dropout(layer, 0.3, inputs)
inputs, weight = (torch.randn(s).double().requires_grad_() for s in ((2, 3, 8), (4, 8)))
assert torch.autograd.gradcheck(seeded, (inputs, weight))
kept = seeded(torch.ones(20000, 1), torch.ones(1, 1))
assert abs(kept.mean() - 1) < 0.02 and abs((kept == 0).float().mean() - 0.3) < 0.02
"""


def test_the_fused_dropout_has_the_right_share_scale_and_gradients(warm_server):
    warm_server.run(DROPOUT)


def test_the_loss_and_gradients_are_the_models_own(warm_server, tmp_path):
    models = json.dumps({name: settings for name, (settings, *_) in MODELS.items()})
    lines = warm_server.run(COMPARE, tmp_path, stdin=models).splitlines()
    found = {name: rest for name, *rest in map(json.loads, lines)}
    assert {name: rest[:2] for name, rest in found.items()} == {
        name: rest for name, (_, *rest) in MODELS.items()
    }
    assert {name: rest[2] for name, rest in found.items() if not rest[2] < 1e-4} == {}
