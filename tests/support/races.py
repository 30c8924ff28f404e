"""Runs kernels in Pallas's interpreter, and fails if its detector finds a race."""

import contextlib
from unittest import mock

import jax
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from tests.support.targets import interpreted


@contextlib.contextmanager
def interpreted_without_a_race():
    """Asks each kernel's detector, since each JAX reports a race in a way of its own."""
    detectors, detector_type = [], gpu_callbacks.GPURaceDetectionState

    def new_detector(*args, **kwargs):
        detectors.append(detector_type(*args, **kwargs))
        # JAX 0.12 would raise inside the kernel, which spoils the interpreter for later tests.
        detectors[-1].on_race = "warn"
        return detectors[-1]

    with (
        mock.patch.object(gpu_callbacks, "GPURaceDetectionState", new_detector),
        interpreted(detect_races=True),
    ):
        yield
        jax.effects_barrier()  # A kernel may still be running.
    assert detectors, "No kernel ran under the race detector."
    assert not any(each.races_found for each in detectors), "A kernel has a race: see the output."
