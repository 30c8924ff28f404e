import json

import pytest

from benchmarks import layer
from benchmarks._problems import workload_file
from tests.support.docs import ROOT

EXAMPLE = ROOT / "examples" / "workloads.json"
SMALL = {
    "num_experts": 4,
    "k": 2,
    "hidden_size": 64,
    "inter_size": 64,
    "num_tokens": 3,
    "act_fn": 3,
}


@pytest.fixture
def read(tmp_path):
    def read(*items, numbering="old"):
        (tmp_path / "file.json").write_text(json.dumps(items))
        return workload_file.read(tmp_path / "file.json", numbering)

    return read


def test_the_example():
    entries = workload_file.read(EXAMPLE)
    dtypes = "bfloat16 fp8_static int4_per_output float16 bfloat16 nvfp4 mxfp4_fp8 float32 int8"
    assert [entry.columns(1)["dtype"] for entry in entries] == dtypes.split()
    split, named, reusing, explicit = (entries[index] for index in (3, 4, 5, 7))
    assert (split.share.experts, split.share.intermediate, split.share.rank) == (4, 3584, 1)
    assert (split.part, split.chosen, split.workload.routing.name) == (
        "up",
        {"up": ("all",)},
        "uniform",
    )
    assert reusing.workload.routing == named.workload.routing
    assert (reusing.chosen, reusing.workload.has_bias) == ({"up": (0, 1)}, True)
    ids, weights = explicit.workload.make_routes(3)[0]
    assert (ids.tolist(), weights) == ([[0, 1], [0, 3], [0, 1]], None)
    assert explicit.workload.activation == "relu"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_as_people_save_it(tmp_path, encoding):
    text = EXAMPLE.read_text().replace("\n", "\r\n").upper()
    (tmp_path / "file.json").write_bytes(
        text.replace("GRANITE_1B_LAYER", "granite_1b_layer", 1).encode(encoding)
    )
    saved, clean = workload_file.read(tmp_path / "file.json"), workload_file.read(EXAMPLE)
    assert repr(saved).lower() == repr(clean).lower()


def test_a_file_runs(command, tmp_path):
    items = [SMALL | {"dtypes": ["half"], "ep_size": 2, "world_rank": 1, "bias": 1}]
    (tmp_path / "file.json").write_text(json.dumps(items))
    row = command(layer, f"--input_file={tmp_path}/file.json").row()
    assert (row["disposition"], row["name"], row["rank"]) == ("passed", "entry 0", 1)


def test_defaults(read):
    entries = read(SMALL)
    assert len(entries) == 8
    assert entries[0].workload.make_routes(3)[0][0].tolist() == [[0, 2], [1, 3], [2, 0]]


@pytest.mark.parametrize(
    ("value", "numbering", "name"),
    [
        (3, "old", "swiglu"),
        (3, "new", "relu"),
        (7, "old", "identity"),
        (7, "new", "clamped_swiglu"),
        ("SwigluBias", "old", "clamped_swiglu"),
        ("Geglu", "new", "geglu"),
    ],
)
def test_activations(read, value, numbering, name):
    assert read(SMALL | {"act_fn": value}, numbering=numbering)[0].workload.activation_name == name


@pytest.mark.parametrize(("gemm", "chosen"), [(1, {"up": (0, 1)}), (2, {"down": ("all",)})])
def test_one_matmul_has_uniform_routing_and_only_its_own_tactics(read, gemm, chosen):
    keys = {"dtypes": "bf16", "tactic_id1": [0, 1], "tactic_id2": "all", "routing_name": "mine"}
    alone, whole = read(
        SMALL | keys | {"gemm_to_profile": gemm, "selected_experts": [0, 1]},
        SMALL | {"dtypes": "bf16", "selected_experts": "mine"},
    )
    assert (alone.workload.routing.name, alone.chosen) == ("uniform", chosen)
    assert whole.workload.routing.ids == (0, 1)


@pytest.mark.parametrize("name", ["skewed", "Uniform"])
def test_a_routing_may_have_any_name_that_tensorrt_llm_leaves_free(read, name):
    small = SMALL | {"dtypes": "bf16"}
    _, reusing, built_in = read(
        small | {"routing_name": name, "expert_distribution": [1, 1, 0, 0]},
        small | {"expert_distribution": name},
        small | {"expert_distribution": "uniform"},
    )
    assert set(reusing.workload.make_routes(50)[0][0].ravel().tolist()) == {0, 1}
    assert not built_in.workload.routing.weights


def test_int4_and_fp8_are_tensorrt_llms(read):
    entries = read(SMALL | {"hidden_size": 256, "dtypes": ["int4", "fp8"]})
    int4, fp8 = (entry.workload.abstract_experts.w_up for entry in entries)
    assert int4.scales.shape == (4, 1, 64)
    assert fp8.input_scale.shape == (4,)


@pytest.mark.slow
def test_a_row_says_how_it_differs_from_tensorrt_llms(command, tmp_path):
    (tmp_path / "file.json").write_text(json.dumps([SMALL | {"dtypes": ["int4", "fp8"]}]))
    result = command(layer, f"--input_file={tmp_path}/file.json", "--baselines=")
    assert result.column("disposition") == ["passed"] * 2
    assert result.column("reason") == [
        f"unlike TensorRT-LLM, which {words} and times every tactic for auto"
        for words in ("has float16 tokens", "starts from fp8 tokens")
    ]


def test_an_unknown_key_gets_a_warning(read, capsys):
    read(SMALL | {"ep_sise": 2})
    assert (
        "entry 0: ignoring the unknown key 'ep_sise'. Is it 'ep_size'?" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("k", None, "missing"),
        ("k", 5, "from 1 to 4"),
        ("k", True, "but got true"),
        ("num_tokens", 1.5, "whole number"),
        ("num_tokens", float("nan"), "whole number"),
        ("num_tokens", 10**400, "whole number"),
        ("act_fn", 8, "from 0 to 7, but got 8, with --act_fn_numbering=old"),
        ("dtypes", ["fp6"], 'one of bf16, .* but got "fp6"'),
        ("dtypes", [], "empty"),
        ("ep_size", 3, "a divisor of 4"),
        ("tp_size", 3, "a divisor of 64"),
        ("world_rank", 1, "from 0 to 0"),
        ("gemm_to_profile", 4, "from 1 to 3"),
        ("tactic_id1", {"is_sm90": True}, "an object"),
        ("tactic_id", -2, "indices, auto or all"),
        ("selected_experts", [0, 1, 2], "no multiple of k"),
        ("selected_experts", "later", "one of uniform"),
        ("expert_distribution", [1, 2], "2 weights for 4 experts"),
        ("expert_distribution", [1, 1, 1, -1], "from 0, but got -1"),
        ("routing_name", "uniform", "names no other routing"),
        ("routing_values", [0, 1], "Use 'selected_experts'"),
        ("routing_distribution", "uniform", "Use 'expert_distribution'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_entry_is_named_by_index_and_key(read, key, value, message):
    with pytest.raises(ValueError, match=f"entry 1, key '{key}', .*{message}"):
        read(SMALL | {"dtypes": "bf16"}, SMALL | {key: value})


def test_a_format_that_cannot_be_split_costs_only_its_row(command, tmp_path):
    item = SMALL | {"inter_size": 768, "tp_size": 4, "dtypes": ["int4_grouped", "bf16"]}
    (tmp_path / "file.json").write_text(json.dumps([item]))
    result = command(layer, f"--input_file={tmp_path}/file.json", "--dry_run")
    assert result.column("disposition") == ["invalid_problem", "not_run"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{},]", "not valid JSON.*line 1"),
        ("{}", "array of one or more"),
        ("[3]", "entry 0 must be an object"),
        ('[{"k": 1, "K": 2}]', "given twice"),
    ],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        workload_file.read(tmp_path / "file.json")
