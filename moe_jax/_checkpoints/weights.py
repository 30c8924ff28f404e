"""Finding a checkpoint's tensors, in one safetensors file or in shards."""

import difflib
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from moe_jax._checkpoints.files import listing, read_json
from moe_jax._checkpoints.sources import Source
from moe_jax._checkpoints.tensors import Tensor, tensors_in

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth")


class Weights:
    """Knows which file holds each tensor, and fetches a shard only when it is needed."""

    def __init__(self, source: Source) -> None:
        # The same order as transformers, which matters when an old save lies beside a new one.
        path = source.find(_SINGLE_FILE, _INDEX)
        if path is None:
            raise _no_weights(source)
        self._source, self.catalogue = source, path
        self._opened: dict[str, dict[str, Tensor]] = {}
        if path.name == _INDEX:
            self._shards = _read_index(path)
        else:
            self._opened[_SINGLE_FILE] = tensors_in(path)
            self._shards = dict.fromkeys(self._opened[_SINGLE_FILE], _SINGLE_FILE)
        self.names = self._shards.keys()

    def tensor(self, name: str) -> Tensor:
        if name not in self._shards:
            raise self.lacks([name])
        shard = self._shards[name]
        if shard not in self._opened:
            path = self._source.find(shard)
            if path is None:
                raise FileNotFoundError(
                    f"{self._source} lacks {shard}, where {self.catalogue} puts {name}."
                )
            self._opened[shard] = tensors_in(path)
        if name not in self._opened[shard]:
            raise ValueError(f"{shard} lacks {name}, though {self.catalogue} puts it there.")
        return self._opened[shard][name]

    def lacks(self, spellings: Sequence[str]) -> ValueError:
        # difflib is too slow for the 100,000 names of a large model, so it gets a shortlist.
        words = set(spellings[0].split("."))
        related = sorted(self.names, key=lambda name: len(words ^ set(name.split("."))))[:100]
        nearest = difflib.get_close_matches(spellings[0], related, cutoff=0)
        return ValueError(
            f"{self.catalogue} lacks the tensor {' or '.join(spellings)}. "
            f"The nearest it has: {listing(nearest)}."
        )


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise ValueError(f"{path} must have a weight_map from tensor names to file names.")
    for shard in set(shards.values()):
        # This judges the name and not where it resolves to, since the Hub's cache is made of
        # links that leave the folder. Windows's rules cover both separators, and drives.
        name = PureWindowsPath(shard)
        if name.anchor or ".." in name.parts:
            raise ValueError(f"{path} points outside its folder, at {shard!r}.")
    return shards


def _no_weights(source: Source) -> FileNotFoundError:
    names = source.names()
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        detail = (
            f"load_layer never opens pickles such as {listing(pickles, 3)}, since they can run "
            "code. Save the model as safetensors with transformers' save_pretrained."
        )
    else:
        detail = f"It holds {listing(names)}."
    return FileNotFoundError(f"{source} has neither {_SINGLE_FILE} nor {_INDEX}. {detail}")
