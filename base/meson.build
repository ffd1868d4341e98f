# So that the client library can take some of a file's functions and leave the others.
separate_sections = ['-ffunction-sections', '-fdata-sections']

base_library = static_library(
  'base',
  'arena.c', 'base64.c', 'buffer.c', 'check.c', 'clock.c', 'error.c', 'file_set.c', 'log.c', 'machine.c',
  'gpu_signs.c', 'topology.c',
  'memory.c', 'utf8.c',
  c_args: separate_sections,
  include_directories: root_include,
)
base = declare_dependency(link_with: base_library, include_directories: root_include)

# Sanitizers bring an allocator of their own.
allocator = declare_dependency()
if get_option('b_sanitize') == 'none'
  allocator = declare_dependency(sources: files('allocator.c'),
                                 dependencies: dependency('jemalloc'))
endif

# name: {'sources': files, 'dependencies': list}. Each folder that makes a program adds its row.
programs = {}
