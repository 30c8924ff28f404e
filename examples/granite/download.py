"""The model's files, from the Hugging Face Hub or its cache."""

from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

REPO_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"


def download() -> tuple[Path, Tokenizer]:
    """The checkpoint's folder and its tokenizer. The first call fetches 2.7 GB."""
    wanted = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(snapshot_download(REPO_ID, allow_patterns=wanted))
    return folder, Tokenizer.from_file(str(folder / "tokenizer.json"))
