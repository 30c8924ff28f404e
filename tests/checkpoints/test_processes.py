"""In a job of two processes, each reads only its own share, and they save together."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import processes

from .tiny import FAMILIES, INDEX, differing_tensors, tensors_of

EXPERTS, SIZE = 4, 256
JOB = """
import json, sys, pathlib, jax, numpy as np, moe_jax
from moe_jax._checkpoints.tensors import Tensor

root, address, rank = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
jax.distributed.initialize(address, 2, rank)
sizes, read, shares = [], Tensor.read, {}
Tensor.read = lambda *arguments: (sizes.append((part := read(*arguments)).nbytes), part)[1]
for kind in "floats", "fp8":
    whole = moe_jax.load_layer(root / kind, 0)
    expected, total = list(map(np.asarray, jax.tree.leaves(whole))), sum(sizes)
    for axis in "expert", "tensor", "fsdp":
        sizes.clear()
        # Along the experts' axis, a process has only the shards with its own experts.
        source = root / (f"{kind}-{rank}" if axis == "expert" else kind)
        with jax.set_mesh(jax.make_mesh((2,), (axis,))):
            parallel = moe_jax.Parallel(**{f"{axis}_axis": axis})
            layer = moe_jax.load_layer(source, 0, parallel=parallel)
            shares[f"{kind} {axis}"] = sum(sizes) / total
            moe_jax.save_layers(root / f"{kind}-by-{axis}", {0: layer}, like=root / f"{kind}-blank")
        for array, values in zip(jax.tree.leaves(layer), expected, strict=True):
            (shard,) = array.addressable_shards
            np.testing.assert_array_equal(np.asarray(shard.data), values[shard.index])
    sizes.clear()
with jax.set_mesh(jax.make_mesh((2,), ("fsdp",))):
    try:
        moe_jax.save_layers(root / "fp8", {0: layer}, like=root / "floats")
    except Exception as error:
        shares["error"] = type(error).__name__
print(json.dumps(shares))
"""


def write(folder, config, shards, only=None):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    names = {name: shard for shard, tensors in shards.items() for name in tensors}
    (folder / INDEX).write_text(json.dumps({"weight_map": names}))
    for shard in only or shards:
        save_file(shards[shard], folder / shard)


def write_copies(root, kind):
    rng, block = np.random.default_rng(0), "model.layers.0.block_sparse_moe"
    config = json.loads((FAMILIES / "mixtral/original/config.json").read_bytes())
    config |= {"hidden_size": SIZE, "intermediate_size": SIZE}
    shards = {"router.safetensors": {f"{block}.gate.weight": rng.random((EXPERTS, SIZE), "f4")}}
    for expert in range(EXPERTS):
        tensors = shards.setdefault(f"{expert // 2}.safetensors", {})
        for module in (f"{block}.experts.{expert}.w{i}" for i in (1, 2, 3)):
            dtype = "float8_e4m3fn" if kind == "fp8" else "float32"
            tensors[f"{module}.weight"] = rng.random((SIZE, SIZE)).astype(dtype)
            if kind == "fp8":
                tensors[f"{module}.weight_scale_inv"] = rng.random((2, 2), "f4")
    if kind == "fp8":
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write(root / kind, config, shards)
    for rank in range(2):
        write(
            root / f"{kind}-{rank}", config, shards, ["router.safetensors", f"{rank}.safetensors"]
        )
    blank = {shard: {n: np.ones_like(t) for n, t in own.items()} for shard, own in shards.items()}
    write(root / f"{kind}-blank", config, blank)


@pytest.mark.slow
def test_each_process_reads_half(tmp_path):
    for kind in "floats", "fp8":
        write_copies(tmp_path, kind)
    address = processes.free_address()
    job = [processes.launch("-c", JOB, tmp_path, address, rank) for rank in range(2)]
    results = [json.loads(output.splitlines()[-1]) for output, _ in processes.outputs_of(job)]
    assert [shares.pop("error") for shares in results] == ["FileExistsError", "RuntimeError"]
    for shares in results:
        assert len(shares) == 6
        assert all(0.5 <= share < 0.51 for share in shares.values()), shares
    for kind, axis in map(str.split, results[0]):
        assert tensors_of(tmp_path / f"{kind}-by-{axis}")
        assert differing_tensors(tmp_path / f"{kind}-by-{axis}", tmp_path / kind) == []
