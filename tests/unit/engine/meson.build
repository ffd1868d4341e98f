op_harness = declare_dependency(sources: files('harness.c', 'reference.c'),
                                dependencies: [engine_cpu, engine_gpu])
unit_tests += {
  'engine/kernels': [engine_cpu],
  'engine/ops': [op_harness],
  'engine/placement': [engine_plan],
  'engine/pool': [engine_cpu],
}

executable('embed_probe', 'embed_probe.c', dependencies: [engine, engine_text])
