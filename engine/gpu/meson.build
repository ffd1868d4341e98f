engine_gpu = declare_dependency(
  link_with: static_library(
    'gpu',
    'card.c', 'devices.c', 'heap.c', 'launch.c', 'residence.c', 'results.c', 'runner.c', 'share.c',
    'tables.c', 'walk.c',
    dependencies: [engine_plan, threads, dependency('dl')],
  ),
  dependencies: [engine_plan, dependency('dl')],
)
