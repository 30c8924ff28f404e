"""Jobs of several ranks with real NCCL between them, which take turns on one card."""

import contextlib
import ctypes

import jax
import pytest

from tests.support.processes import free_address, launch, outputs_of

pytestmark = pytest.mark.gpu
_EVERY_RANK = {
    "JAX_PLATFORMS": "cuda",
    "XLA_FLAGS": "",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "WARN",
}


def as_hosts(rank):
    return {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"}


def as_one_host(rank):
    return {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MAX_CTAS": "4"}


def start(placement, *cases, ranks=4, **environment):
    """Each case is DISPATCH:TP:TOKENS:FORMAT, and runs both passes under three routings."""
    if placement is as_one_host and nccl_version() < 23_000:
        pytest.skip("ranks of one host can share a card only from NCCL 2.30 on")
    address = free_address()
    shared = _EVERY_RANK | {"JAX_COORDINATOR_BIND_ADDRESS": address} | environment
    command = "-m", "tests.parallel.rank", address, ranks
    return [launch(*command, rank, *cases, **shared, **placement(rank)) for rank in range(ranks)]


def nccl_version():
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return version.value


def check(placement, *cases, **environment):
    for output, _ in outputs_of(start(placement, *cases, **environment)):
        assert output.count("the largest error is") == len(cases)
    print(output)


@pytest.mark.parametrize("placement", [as_hosts, as_one_host])
def test_auto_needs_no_flag(placement):
    check(placement, "auto:1:4096:bf16", "auto:1:64:bf16")


@pytest.mark.parametrize(
    "cases",
    [
        ("ring:1:4096:bf16", "all_gather:2:512:bf16"),
        ("all_to_all:2:20000:bf16", "ring:2:512:fp8_block"),
        ("all_to_all:1:4096:fp8_block", "all_to_all:2:512:mxfp4"),
    ],
    ids=" ".join,
)
def test_strategies_formats_and_a_tensor_axis(cases):
    check(as_hosts, *cases)


SEND_RECV = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"
IS_NEW = jax.__version_info__ >= (0, 12)


@pytest.mark.parametrize(
    ("placement", "flags", "runs"),
    [(as_hosts, "", False), (as_hosts, SEND_RECV, False), (as_one_host, "", IS_NEW)],
    ids=["hosts", "hosts and a flag", "one host"],
)
def test_ragged_runs_or_says_what_it_needs(placement, flags, runs):
    refusal = pytest.raises(AssertionError, match=r"ValueError: dispatch=.*ragged.* needs")
    with contextlib.nullcontext() if runs else refusal:
        check(placement, "ragged:1:4096:bf16", XLA_FLAGS=flags)


def check_direct(*cases, **options):
    refusal = pytest.raises(AssertionError, match=r"ValueError: A direct .* needs JAX 0\.12")
    with contextlib.nullcontext() if IS_NEW else refusal:
        check(as_one_host, *cases, **options)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("dispatch", ["direct", "direct_ring"])
def test_direct_writes_and_500_calls_in_a_row(dispatch, ranks):
    check_direct(f"{dispatch}:1:256:bf16:{500 if ranks == 4 else 30}", ranks=ranks)


def test_direct_writes_with_a_tensor_axis_fp8_and_several_rounds():
    """On JAX's default allocator, where shared buffers lie in one pool with all the others."""
    cases = "direct:2:512:fp8_block", "direct:1:12000:bf16", "direct_ring:2:512:mxfp4"
    pool = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.03"}
    check_direct(*cases, **pool)


def test_direct_writes_across_hosts_are_refused():
    with pytest.raises(AssertionError, match="needs every device of the mesh on one host"):
        check(as_hosts, "direct:1:256:bf16", ranks=2)
