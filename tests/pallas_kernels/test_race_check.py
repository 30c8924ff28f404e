"""The check that the race tests rely on can fail."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.launch import launch
from tests.support.races import interpreted_without_a_race


def hand_over(*, reader_waits):
    """One warpgroup puts values in shared memory, and another copies them out."""

    def body(source, target, shared, is_full):
        @pl.when(jax.lax.axis_index("warpgroup") == 0)
        def _():
            shared[...] = source[...]
            plgpu.barrier_arrive(is_full)

        @pl.when(jax.lax.axis_index("warpgroup") == 1)
        def _():
            if reader_waits:
                plgpu.barrier_wait(is_full)
            target[...] = shared[...]
            if not reader_waits:
                plgpu.barrier_wait(is_full)

    x = jnp.ones(128)
    scratch = {"shared": plgpu.SMEM(x.shape, x.dtype), "is_full": plgpu.Barrier()}
    outputs = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch(body, x, name="copy", outputs=outputs, blocks=1, warpgroups=2, scratch=scratch)


def test_a_kernel_that_waits_passes():
    with interpreted_without_a_race():
        assert (hand_over(reader_waits=True) == 1).all()


def test_a_planted_race_fails_even_if_a_sound_kernel_follows():
    with pytest.raises(AssertionError, match="has a race"), interpreted_without_a_race():
        hand_over(reader_waits=False)
        hand_over(reader_waits=True)


def test_running_no_kernel_fails():
    with pytest.raises(AssertionError, match="No kernel ran"), interpreted_without_a_race():
        pass
