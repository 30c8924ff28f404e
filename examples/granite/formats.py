"""The weight formats that the commands offer, by their names on the command line."""

from moe_jax import WeightFormat

FORMATS = {
    "fp8": WeightFormat("fp8"),
    "fp8_block": WeightFormat("fp8_block"),
    "int8": WeightFormat("int8"),
    "int4": WeightFormat("int4"),
    "int4_g32_zero": WeightFormat("int4", group_size=32, zero_point=True),
    "mxfp4": WeightFormat("mxfp4"),
    "nvfp4": WeightFormat("nvfp4"),
    "mxfp4_fp8": WeightFormat("mxfp4_fp8"),
    "int4+fp8": WeightFormat("int4", activations="fp8"),
    "mxfp4+fp8": WeightFormat("mxfp4", activations="fp8"),
    "nvfp4+fp8": WeightFormat("nvfp4", activations="fp8"),
}
