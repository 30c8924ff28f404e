"""Rows to print, store and report."""

from benchmarks._flags import parse_flags
from benchmarks._results import table
from benchmarks._results.result import Result
from tests.benchmarks.conftest import H100

FLOPS, NBYTES = 2 * 8192 * 8 * 3 * 2048 * 1024, 64 * 3 * 2048 * 1024 * 2
OURS = Result("moe_jax", "passed", microseconds=1500.0, error=3e-3, flops=FLOPS, nbytes=NBYTES)
# As version 1 stores it. Every later release must read this.
STORED = """\ufeffresults_version,command,label,tokens,dtype,implementation,backend,tactic,\
disposition,reason,microseconds,scaled_microseconds,limit_microseconds,flops,bytes,tflops_per_s,\
gb_per_s,limit_tflops_per_s,limit_gb_per_s,peak_bytes,error,kernels,device,versions\r
1,layer,'=a|b,32,bfloat16,moe_jax,hopper,,passed,,200,200,150,1e9,5e8,5,2500,750,3350,,0.003,,GPU,v\r
1,layer,'=a|b,32,bfloat16,moe_jax,hopper,,incorrect,,10,10,150,1e9,5e8,5,2500,750,3350,,1,,GPU,v\r
1,layer,'=a|b,32,bfloat16,tokamax,,,passed,,300,300,150,1e9,5e8,3.3,1667,750,3350,,0.004,,GPU,v\r
1,layer,'=a|b,64,bfloat16,tokamax,,,not_run,no memory,,,,,,,,750,3350,,,,GPU,v\r
"""
SHOWN = (
    *("tokens", "implementation", "µs", "scaled µs", "tokens/s", "TFLOP/s", "GB/s"),
    *("of limit", "peak MB", "error"),
)


def start(*flags):
    output = table.Table("layer", parse_flags(flags, None, table.FLAGS), 2, SHOWN)
    output.heading("", H100)
    output.advance()
    return output
