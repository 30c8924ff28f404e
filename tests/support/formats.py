import pytest

from moe_jax import WeightFormat
from moe_jax._quant.schemes import SCHEMES

FORMATS = [*map(WeightFormat, SCHEMES), WeightFormat("int4", group_size=32, zero_point=True)]
every_format = pytest.mark.parametrize(
    "weight_format", FORMATS, ids=lambda f: f.name + "+zero" * f.zero_point
)
