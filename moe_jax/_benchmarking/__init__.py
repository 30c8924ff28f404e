"""The library's side of the benchmarks: what they may use of it, and their console command."""
