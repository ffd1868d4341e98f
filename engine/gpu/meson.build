engine_gpu = declare_dependency(
  link_with: static_library('gpu', 'devices.c', dependencies: [engine_plan, dependency('dl')]),
  dependencies: [engine_plan, dependency('dl')],
)
