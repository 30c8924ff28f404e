import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks._running.programs import Calls, Program


def test_a_program_that_was_prepared_from_shapes_is_not_traced_again():
    traces = []
    program = Program(lambda x: traces.append(x) or x + 1)
    assert program.prepare(jax.ShapeDtypeStruct((3,), jnp.float32)).shape == (3,)
    assert (program(jnp.zeros(3)).tolist(), len(traces)) == ([1, 1, 1], 1)


@pytest.mark.parametrize(("are_separate", "times"), [(False, 1), (True, 3)])
def test_separate_calls_share_no_work_on_their_weights(are_separate, times):
    calls = Calls(lambda x, i, w: (x + i) @ jnp.sort(w), {}, None, None, are_separate)
    operands = jnp.ones(4), [(jnp.float32(i),) for i in range(3)], jnp.ones((4, 4))
    program, count = calls.bind(*operands)
    assert (count, [y[0] for y in program()]) == (3, [4, 8, 12])
    assert len(re.findall(r" sort\(", program.func.as_text())) == times
