# The two flags let loops with comparisons vectorize. Neither changes a result.
sample_library = static_library(
  'sample', 'blocks.c', 'candidates.c', 'depth.c', 'penalties.c', 'sampler.c',
  c_args: ['-ftree-vectorize', '-fno-trapping-math'],
  dependencies: [base, math, threads],
)
engine_sample = declare_dependency(link_with: sample_library, dependencies: [base, math, threads])
