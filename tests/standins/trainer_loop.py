"""A script that trains as transformers' Trainer does, as far as `watch` can tell, without torch."""

import sys
from pathlib import Path

CALLBACKS = """
class CallbackHandler:
    def on_train_begin(self, args, state, control): return control
    def on_step_end(self, args, state, control): return control
    def on_save(self, args, state, control): return control
    def on_train_end(self, args, state, control): return control
"""
SCRIPT = """
import argparse, json, os, sys, time
from pathlib import Path
from types import SimpleNamespace as Values
from transformers.trainer_callback import CallbackHandler

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--every", type=int, default=10**6)
parser.add_argument("--fail", nargs=2, action="append", default=[])
parser.add_argument("--resume_from_checkpoint", "--resume-from-checkpoint", dest="saved")
given, rest = parser.parse_known_args()
starts = Path("starts").read_text().splitlines() if Path("starts").exists() else []
Path("starts").write_text("".join(f"{line}\\n" for line in [*starts, json.dumps(sys.argv[1:])]))
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
args = Values(output_dir="out", save_total_limit=None, world_size=ranks, process_index=rank)
step = int(given.saved.rpartition("-")[2]) if given.saved else 0
state = Values(global_step=step, max_steps=given.steps, is_local_process_zero=not rank)
handler, control = CallbackHandler(), Values(should_save=False)
handler.on_train_begin(args, state, control)
while state.global_step < state.max_steps:
    time.sleep(0.01)
    step = state.global_step = state.global_step + 1
    print({"loss": 1.5, "epoch": 0.1})
    control.should_save = not step % given.every or step == state.max_steps
    if handler.on_step_end(args, state, control).should_save:
        (folder := Path(f"out/checkpoint-{step}")).mkdir(parents=True, exist_ok=True)
        for name in ("adapter_model.bin", "optimizer.pt", "scheduler.pt"):
            (folder / name).write_bytes(b"0" * 1000)
        (folder / "trainer_state.json").write_text(json.dumps(vars(state)))
        handler.on_save(args, state, control)
    if given.fail[len(starts) :] and step == int(given.fail[len(starts)][0]):
        raise eval(given.fail[len(starts)][1])
handler.on_train_end(args, state, control)
print({"train_runtime": 1.0})
"""


def write(folder: Path, script: str = SCRIPT) -> list[str]:
    """And its command."""
    (folder / "transformers").mkdir(exist_ok=True)
    (folder / "transformers/trainer_callback.py").write_text(CALLBACKS)
    (folder / "train.py").write_text(script)
    return [sys.executable, "train.py"]
