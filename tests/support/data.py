"""Random operands at unit scale, and comparison by relative error."""

import jax.numpy as jnp
import numpy as np

import moe_jax

TOLERANCES = {"bfloat16": 5e-3, "float16": 1e-3, "float32": 1e-5}


def normal(seed, shape, dtype=jnp.bfloat16, scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    return jnp.asarray(values.astype(dtype))


def random_experts(count, hidden=64, inner=64, *, dtype=jnp.bfloat16, gated=True, bias=False):
    def matrix(seed, inputs, outputs):
        return normal(seed, (count, inputs, outputs), dtype, inputs**-0.5)

    return moe_jax.Experts(
        w_gate=matrix(1, hidden, inner) if gated else None,
        w_up=matrix(2, hidden, inner),
        w_down=matrix(3, inner, hidden),
        b_gate=normal(4, (count, inner), dtype) if bias and gated else None,
        b_up=normal(5, (count, inner), dtype) if bias else None,
        b_down=normal(6, (count, hidden), dtype) if bias else None,
    )


def random_routes(tokens, experts, top_k, seed=0):
    rng = np.random.default_rng(seed)
    ids = np.argsort(rng.random((tokens, experts)))[:, :top_k].astype(np.int32)
    return ids, rng.uniform(0.2, 1.0, (tokens, top_k)).astype(np.float32)


def assert_close(actual, expected, tolerance=None):
    """Bounds the whole error, and more loosely each row's, so that one bad row cannot hide."""
    tolerance = tolerance or TOLERANCES[actual.dtype.name]
    assert actual.shape == expected.shape
    expected = np.asarray(expected, np.float64)
    assert np.isfinite(expected).all()  # An infinite norm would allow any error.
    error = np.asarray(actual, np.float64) - expected
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(expected)
    row_norms = np.linalg.norm(expected, axis=-1)
    assert (np.linalg.norm(error, axis=-1) <= 4 * tolerance * row_norms).all()


def assert_matches_reference(backend, x, ids, weights, experts, **options):
    y = moe_jax.apply_experts(x, ids, weights, experts, backend=backend, **options)
    exact_x = np.asarray(x).astype(np.float32)
    assert y.dtype == x.dtype
    assert_close(
        y, moe_jax.apply_experts(exact_x, ids, weights, experts, backend="reference", **options)
    )
    return y
