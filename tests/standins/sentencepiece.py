"""Tokenizers of the SentencePiece kind, trained on the spot, in the forms that models ship."""

import json

import tokenizers
from tokenizers import normalizers, pre_tokenizers

STYLES = ("llama2", "mistral", "gemma")


def train(texts, size, special, style):
    """BPE with byte fallback, whose merges see no word boundary but the one that they learnt."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    settings = json.loads(tokenizer.to_str())
    vocabulary = settings["model"]["vocab"]
    for token in (*(f"<0x{byte:02X}>" for byte in range(256)), "▁▁"):
        vocabulary.setdefault(token, len(vocabulary))
    settings["model"]["merges"].append(["▁", "▁"])
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    spaces = normalizers.Replace(" ", "▁")
    if style == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        tokenizer.pre_tokenizer = None
    elif style == "gemma":
        tokenizer.normalizer = spaces
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(special)
    return tokenizer
