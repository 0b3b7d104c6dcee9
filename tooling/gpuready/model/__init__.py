"""A model's files, tokenizer and chat template, without torch or transformers."""
