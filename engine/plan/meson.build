engine_plan = declare_dependency(
  link_with: static_library('plan', 'builder.c', 'placement.c', 'plan.c', 'uses.c',
                            dependencies: [engine_format, pcre2]),
  dependencies: engine_format,
)
