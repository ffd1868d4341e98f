probe_library = static_library(
  'probe',
  'child.c', 'choice.c', 'selection.c', 'survey.c',
  dependencies: [worker_model],
)
probe = declare_dependency(link_with: probe_library, dependencies: [worker_model])

programs += {'bulkhead-probe': {'sources': files('main.c'), 'dependencies': [probe]}}
