"""The domains of the SVERL paper and of the benchmarks, as Gymnasium envs."""
