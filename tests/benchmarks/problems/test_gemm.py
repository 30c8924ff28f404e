import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks._problems.gemm import Distribution


def test_distributions():
    def draw(text):
        return np.asarray(Distribution.parse(text).draw(0, (50, 40), jnp.dtype("float32")))

    assert draw("sequential,start:1,delta:2")[1, :2].tolist() == [81, 83]
    assert set(draw("uniform,min:0,max:3,scale:0").ravel()) == {0, 1, 2, 3}
    assert set(draw("uniform").ravel()) == set(range(-4, 5))
    assert set(draw("uniform,min:-0.4,max:0.4,scale:1").ravel()) == {-0.5, 0, 0.5}
    assert draw("sequential,start:-1.5,delta:1,scale:0")[0, :5].tolist() == [-2, -1, 1, 2, 3]
    assert draw("gaussian").std() == pytest.approx(4, abs=0.2)
    values = draw("Gaussian, mean:5, stddev:2")
    assert (values.mean(), values.std()) == pytest.approx((5, 2), abs=0.15)
