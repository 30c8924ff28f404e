import dataclasses

import pytest

from moe_jax import WeightFormat
from moe_jax._quant.schemes import SCHEMES
from tests.support.marks import slow_except

FORMATS = [*map(WeightFormat, SCHEMES), WeightFormat("int4", group_size=32, zero_point=True)]
# Options that change only a small part of a kernel, which has tests of its own.
OPTIONS = {
    "fp8_per_channel": WeightFormat("fp8", per_channel=True),
    "fp8_block_power_of_two": WeightFormat("fp8_block", power_of_two=True),
    "int8_groups_zero": WeightFormat("int8", group_size=32, zero_point=True),
}
# One for each decoder. tests/quant/test_fp8_activations.py checks their values.
TO_FP8 = [
    dataclasses.replace(each, activations="fp8")
    for each in (WeightFormat("mxfp4"), WeightFormat("nvfp4"), FORMATS[-1])
]


def name_of(weight_format):
    name = weight_format.name + "+zero" * weight_format.zero_point
    return name + "+fp8" * bool(weight_format.activations)


def with_input_scale(fp8_matrices, scales):
    static = WeightFormat("fp8", input_scale=True)
    return dataclasses.replace(fp8_matrices, input_scale=scales, format=static)


every_format = pytest.mark.parametrize("weight_format", FORMATS, ids=name_of)
# For costly tests. The quick two are one that rounds the activations and one that is packed.
every_format_mostly_slow = pytest.mark.parametrize(
    "weight_format", slow_except(FORMATS, WeightFormat("fp8_block"), FORMATS[-1]), ids=name_of
)
