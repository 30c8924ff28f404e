"""Adapters in the format of Hugging Face's PEFT, over the models of transformers 5."""
