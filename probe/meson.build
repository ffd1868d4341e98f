build_options = 'build type @0@, optimization @1@, sanitizers @2@'.format(
  get_option('buildtype'), get_option('optimization'), get_option('b_sanitize'))

probe = declare_dependency(
  link_with: static_library(
    'probe',
    'child.c', 'choice.c', 'selection.c', 'survey.c', 'doctor/cases.c', 'doctor/comparison.c',
    'doctor/doctor.c', 'doctor/examination.c', 'doctor/model.c', 'doctor/system.c',
    c_args: '-DBH_BUILD_OPTIONS="@0@"'.format(build_options),
    dependencies: worker_model,
  ),
  dependencies: worker_model,
)

programs += {'bulkhead-probe': {'sources': files('main.c'), 'dependencies': [probe]}}
