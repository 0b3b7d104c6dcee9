"""A small fine-tuning project with a two-layer model of random weights."""

import functools
import json
import random

import numpy as np
import tokenizers
import yaml

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = "red green blue oak elm fir wren lark crow iron zinc lead north south east west".split()  # noqa: SIM905
VOCABULARY, WIDTH, HIDDEN = 384, 64, 128


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def chat(number, **fields):
    words = random.Random(number).sample(WORDS, 4)
    return {
        "messages": turns(f"Reverse {number}: {' '.join(words)}", " ".join(words[::-1])),
        **fields,
    }


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
    )


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@functools.cache
def tokenizer_json():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"user assistant Reverse\n\n    {' '.join(WORDS)}"] * 3, trainer)
    return tokenizer.to_str()


def _write_weights(path, key_width=WIDTH):
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    for layer in range(2):
        parts = {
            f"self_attn.{name}_proj": (key_width if name in "kv" else WIDTH, WIDTH)
            for name in "qkvo"
        }
        parts |= {
            "mlp.gate_proj": (HIDDEN, WIDTH),
            "mlp.up_proj": (HIDDEN, WIDTH),
            "mlp.down_proj": (WIDTH, HIDDEN),
        }
        parts |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    chance, header, data = np.random.default_rng(0), {}, b""
    for name, shape in shapes.items():
        values = chance.normal(0, 0.1, shape) if len(shape) > 1 else np.ones(shape)
        start, data = len(data), data + values.astype("<f4").tobytes()
        header[f"{name}.weight"] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


class Project:
    def __init__(self, root):
        self.root, self.model = root, root / "model"
        self.train, self.eval = root / "train.jsonl", root / "eval.jsonl"
        self.recipe = root / "training/config.yaml"
        self.model.mkdir(parents=True)
        self.recipe.parent.mkdir()
        (root / "pyproject.toml").touch()
        (self.model / "tokenizer.json").write_text(tokenizer_json())
        _write_weights(self.model / "model.safetensors")
        self.edit(
            "config.json",
            model_type="llama",
            architectures=["LlamaForCausalLM"],
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=HIDDEN,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=512,
            tie_word_embeddings=True,
            rms_norm_eps=1e-5,
            bos_token_id=0,
            eos_token_id=2,
        )
        self.edit(
            "tokenizer_config.json",
            chat_template=CHATML,
            bos_token=SPECIAL[0],
            eos_token=SPECIAL[2],
            pad_token=SPECIAL[2],
        )
        self.settings = {}
        self.set(model={"base_model": "model", "max_seq_length": 128})
        self.set(data={"dataset_path": "train.jsonl", "eval_path": "eval.jsonl"})
        write_lines(self.train, map(chat, range(40)))
        write_lines(self.eval, map(chat, range(100, 108)))

    def set(self, **sections):
        for name, values in sections.items():
            self.settings[name] = self.settings.get(name, {}) | values
        self.recipe.write_text(yaml.safe_dump(self.settings, sort_keys=False))

    def edit(self, name, **changes):
        """Change one of the model's JSON files."""
        path = self.model / name
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes)
        )

    def share_key_heads(self):
        self.edit("config.json", num_key_value_heads=1)
        _write_weights(self.model / "model.safetensors", key_width=WIDTH // 2)

    def put(self, line, row, path=None):
        path = path or self.train
        lines = path.read_text().splitlines()
        lines[line - 1] = {"messages": row} if isinstance(row, list) else row
        write_lines(path, lines)

    def add_sparse_weight(self, name, parameters):
        """A bf16 matrix of about that many parameters, which takes no room on the disk."""
        path = self.model / "model.safetensors"
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        data, shape = content[start:], [int(parameters) // WIDTH, WIDTH]
        end = len(data) + 2 * shape[0] * WIDTH
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), end]}
        text = json.dumps(json.loads(content[8:start]) | {name: entry}).encode()
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text + data)
            file.truncate(8 + len(text) + end)
