# The CUDA module's own source, compiled for the CPU against the stand-in. A test chooses it by
# putting this folder of the build in LD_LIBRARY_PATH.
if not (get_option('stand_in_for_cuda') and host_machine.cpu_family() == 'x86_64' and
        add_languages('cpp', required: false, native: false))
  test('cuda_stand_in', find_program('sh'),
       args: ['-c', 'echo "The stand-in for CUDA needs g++ on x86-64"; exit 77'])
  subdir_done()
endif

# Kernels view memory as whatever suits them, and a GPU faults on a misaligned access.
stand_in_arguments = ['-std=gnu++17', '-g1', '-fno-strict-aliasing', '-fno-math-errno',
                      '-fno-exceptions', '-fcf-protection=none', '-Wno-unknown-pragmas',
                      '-Wno-missing-field-initializers']
if get_option('b_sanitize').contains('undefined')
  stand_in_arguments += '-fno-sanitize-recover=all'
else
  stand_in_arguments += ['-fsanitize=alignment', '-fsanitize-undefined-trap-on-error']
endif
stand_in_include = [root_include, include_directories('stand_in')]
stand_in = declare_dependency(
  link_whole: static_library(
    'stand_in', 'stand_in/devices.cpp', 'stand_in/matrices.cpp', 'stand_in/memory.cpp',
    'stand_in/streams.cpp', 'stand_in/threads.cpp',
    cpp_args: stand_in_arguments, include_directories: stand_in_include,
    gnu_symbol_visibility: 'hidden',
  ),
  compile_args: stand_in_arguments,
  include_directories: stand_in_include,
  dependencies: threads,
)

# Meson would hand a file named *.cu to nvcc.
wrappers = []
foreach name : cuda_names
  wrappers += configure_file(input: 'wrapper.cpp.in', output: name + '.cpp',
                             configuration: {'name': name})
endforeach
stand_in_module = shared_module(
  'bulkhead-cuda', wrappers, dependencies: [stand_in, engine_plan], gnu_symbol_visibility: 'hidden',
  link_args: [cuda_link_arguments, '-Wl,--wrap=dlopen,--wrap=dlsym,--wrap=dlerror'],
)
