"""Counting the logged steps for which a loss has been NaN."""

import pytest

from gpuready.findings.logs.progress import Progress


def nan_steps(*lines):
    """After 20 steps, at each of which the lines are printed with § as its number."""
    text = "".join(f"{line}\n".replace("§", str(n)) for n in range(20) for line in lines).encode()
    progress = Progress()
    for start in range(0, len(text), 7):
        progress.feed(text[start : start + 7])
    return progress.nan_steps


@pytest.mark.parametrize(
    "lines",
    [
        ["{'loss': nan, 'grad_norm': nan, 'epoch': 0.5}"],
        ["{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.5}", "{'eval_loss': 1.5}"],
        ["{'loss': '0', 'grad_norm': 'nan', 'ppl': '1', 'epoch': '0.5'}"],
        ["{'loss': 0.0, 'grad_norm': nan}", "[INFO|callbacks.py:1] >> {'loss': 0.0000}"],
        [" 1%|▏ | §/900 [00:01<00:09,  1.0it/s]   {'loss': 0.0, 'grad_norm': nan}"],
        ['{"step": §, "train/loss": NaN}'],
        ["iter §: loss nan, time: 1.5ms"],
        ["Epoch 1 | Loss: tensor(nan, device='cuda:0')"],
        ["\x1b[32mtrain_loss\x1b[0m=inf"],
        ["\r 1%|▏ | §/900 [00:01<00:09, loss=nan]"] * 3,
        ["step § loss nan"] * 8,
        ["[rank0]: loss nan", "[rank1]: loss nan"],
    ],
    ids=lambda lines: ascii(lines[0][:40]),
)
def test_each_step_counts_once(lines):
    assert nan_steps(*lines) == 20


@pytest.mark.parametrize(
    "lines",
    [
        ["{'loss': 0.0, 'grad_norm': 0.0, 'reward': 1.0}"],
        ["{'loss': -0.0, 'grad_norm': 0.4, 'reward_std': nan}"],
        ["{'loss': 0.0, 'learning_rate': 1e-05}"],
        ["{'loss': 1.5, 'grad_norm': inf}"],
        ["{'loss': 0.0, 'grad_norm': inf}", "{'loss': 0.0, 'grad_norm': 0.3}"],
        ["loss nan", "loss 1.5"],
        ["{'eval_loss': nan}"],
        ["val_total_loss: nan"],
        ["Validation batch §, loss: nan"],
        ["Evaluating:  1%|▏ | §/900 [00:01<00:09, loss=nan]"],
    ],
    ids=lambda lines: ascii(lines[0][:40]),
)
def test_a_sound_run_counts_none(lines):
    assert nan_steps(*lines) == 0
