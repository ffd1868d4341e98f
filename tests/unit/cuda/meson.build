# These two take any GPU's name.
cuda_paths = executable('cuda_paths', 'paths.c', dependencies: [op_harness, cmocka])
cuda_interface = executable('cuda_interface', 'interface.c', dependencies: [engine_gpu, cmocka])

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
# A sanitizer's runtime is the program's. These flags keep gcc from naming a second one here.
no_runtimes = cc.get_id() == 'gcc' ? ['-static-libasan', '-static-libubsan'] : []
stand_in_module = shared_module(
  'bulkhead-cuda', wrappers, dependencies: [stand_in, engine_plan], gnu_symbol_visibility: 'hidden',
  link_args: [cuda_link_arguments, no_runtimes, '-Wl,--wrap=dlopen,--wrap=dlsym,--wrap=dlerror'],
)

test('cuda_strictness',
     executable('cuda_strictness', 'strictness.cpp', dependencies: [stand_in, cmocka]),
     # Its faults are meant, so their reports are not to be kept.
     env: {'ASAN_OPTIONS': 'symbolize=0', 'UBSAN_OPTIONS': 'symbolize=0'})

# A small GPU with tensor cores; a larger one, with the least shared memory and its threads in
# reverse; and one without tensor cores, in both orders where it has kernels of its own.
forward = {}
reverse = {'STAND_IN_CUDA_REVERSE': '1', 'STAND_IN_CUDA_CAPABILITY': '75',
           'STAND_IN_CUDA_PROCESSORS': '5'}
pascal = {'STAND_IN_CUDA_CAPABILITY': '61'}
ops = unit_programs['engine_ops']
foreach name, run : {
  'ops': [ops, ['CUDA0', 'CUDA1'], forward],
  'ops_reverse': [ops, ['CUDA1'], reverse],
  'ops_pascal': [ops, ['CUDA0'], pascal],
  'paths': [cuda_paths, ['CUDA0'], forward],
  'paths_reverse': [cuda_paths, ['CUDA0'], reverse],
  'paths_pascal': [cuda_paths, ['CUDA0', '*attention*'], pascal + {'STAND_IN_CUDA_REVERSE': '1'}],
  'interface': [cuda_interface, ['CUDA1'], forward],
  'interface_reverse': [cuda_interface, ['CUDA0'], reverse],
  'failures': [executable('cuda_failures', 'failures.c', dependencies: [engine_gpu, cmocka]), [], {}],
}
  test('cuda_' + name, run[0], args: run[1], depends: stand_in_module, timeout: 600,
       env: run[2] + {'LD_LIBRARY_PATH': meson.current_build_dir()})
endforeach
