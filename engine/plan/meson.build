engine_plan = declare_dependency(
  link_with: static_library('plan', 'builder.c', 'plan.c', 'uses.c', dependencies: engine_format),
  dependencies: engine_format,
)
