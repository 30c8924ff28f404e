"""What has not been taught about something new raises, and a setting is declared once."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._backends.choice import BACKEND_NAMES
from moe_jax._backends.hopper import Hopper
from moe_jax._backends.triton import Triton
from moe_jax._layer.settings import Settings
from moe_jax._quant.schemes import SCHEMES
from moe_jax._routing.rule import SCORES, Score
from tests.checkpoints.tiny import TINY
from tests.support.data import normal, random_experts, random_routes
from tests.support.processes import launch, outputs_of
from tests.support.targets import TRITON_INTERPRETED, assume_h100, needs_triton, on

X, ROUTES = normal(0, (3, 64)), random_routes(3, 4, 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithMore(moe_jax.Experts):
    gain: jax.Array | None = None


def experts_with_more():
    return WithMore(**vars(random_experts(4)), gain=jnp.ones(4))


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_no_back_end_passes_over_a_new_field_of_experts(backend):
    with assume_h100(), pytest.raises((ValueError, NotImplementedError), match=r"experts\.gain"):
        moe_jax.apply_experts(X, *ROUTES, experts_with_more(), backend=backend)


def test_the_fused_backward_pass_makes_up_no_gradient(monkeypatch):
    monkeypatch.setattr(Hopper, "arrays", [*Hopper.arrays, "gain"])
    gradient = jax.grad(lambda e: moe_jax.apply_experts(X, *ROUTES, e, backend="hopper").sum())
    with assume_h100(), pytest.raises(NotImplementedError, match="no gradient for gain"):
        jax.eval_shape(gradient, experts_with_more())


@on("reference", "xla", "interpreted")
def test_a_new_score_is_one_entry(backend, monkeypatch):
    monkeypatch.setitem(SCORES, "cube", Score(lambda x: 3 * jnp.log(x)))
    rule = moe_jax.RoutingRule("cube", normalize=False)
    ids, weights = moe_jax.route(jnp.array([[1.0, 3.0, 2.0]]), 2, rule, backend=backend)
    assert ids.tolist() == [[1, 2]]
    np.testing.assert_allclose(weights, [[27, 8]], rtol=1e-5)


@pytest.fixture
def new_codes(monkeypatch):
    scheme = SCHEMES["mxfp4"]
    coding = dataclasses.replace(scheme.coding, kind="new")
    monkeypatch.setitem(SCHEMES, "new", dataclasses.replace(scheme, coding=coding))
    return moe_jax.quantize(random_experts(4), "new")


@pytest.mark.parametrize("backend", ["hopper", pytest.param("triton", marks=needs_triton)])
def test_kernels_refuse_codes_that_they_have_no_decoder_for(backend, new_codes):
    with assume_h100(), pytest.raises(ValueError, match="no decoder for new"):
        moe_jax.apply_experts(X, *ROUTES, new_codes, backend=backend)


@on(TRITON_INTERPRETED)
def test_triton_does_not_guess_a_decoder(backend, new_codes, monkeypatch):
    monkeypatch.setattr(Triton, "obstacle", lambda *_: None)
    with pytest.raises(Exception, match="These codes have no decoder"):
        moe_jax.apply_experts(X, *ROUTES, new_codes, backend=backend).block_until_ready()


@pytest.mark.parametrize("module", [moe_jax.MoE, moe_jax.linen.MoE])
def test_help_shows_every_setting(module):
    shown = inspect.signature(module.__init__).parameters
    for field in dataclasses.fields(Settings):
        assert (shown[field.name].kind is inspect.Parameter.KEYWORD_ONLY) == field.kw_only
        assert f"  {field.name}: " in module.__doc__
    assert shown["backend"].default == "auto"


def test_load_layer_takes_the_settings_that_a_checkpoint_leaves_open():
    layer = moe_jax.load_layer(TINY / "fused", 0, router_dtype=jnp.bfloat16)
    _, aux = layer(jnp.ones((2, layer.hidden_size)), return_aux=True)
    assert aux.router_logits.dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="The checkpoint decides top_k"):
        moe_jax.load_layer(TINY / "fused", 0, top_k=2)


def test_importing_the_library_loads_no_kernel_compiler():
    ((output, _),) = outputs_of([launch("-c", "import sys, moe_jax; print(*sys.modules)")])
    loaded = set(output.split())
    assert "moe_jax._backends.hopper" in loaded
    assert not loaded & {"jax.experimental.mosaic.gpu", "jax.experimental.pallas", "triton"}
