# Vectors wider than the baseline's registers never cross a call, so their ABI does not matter.
kernel_arguments = ['-O3', cc.get_supported_arguments('-Wno-psabi', '-Wno-pass-failed')]
# Tiles are unrolled templates, which instrumenting would make slow both to compile and to run. They
# touch only the panels, prepared rows and sums that instrumented code hands them, and the kernel
# tests put guard pages around those.
# Following their variables for a debugger would double the time to compile them.
tile_arguments = get_option('b_sanitize') == 'none' ? [] : ['-fno-sanitize=all']
tile_arguments += get_option('debug') ? ['-g1'] : []

# name: flags, and the tiles written for that instruction set.
instruction_sets = {'plain': [[], ['quantized_plain.c']]}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {'avx2': [['-mavx2', '-mfma', '-mf16c'], ['quantized_avx2.c']]}
endif

kernel_libraries = []
foreach name, set : instruction_sets
  arguments = [kernel_arguments, set[0], '-DBH_VARIANT=' + name]
  kernel_libraries += [
    static_library('floats_' + name, 'floats.c', c_args: arguments, dependencies: engine_plan),
    static_library('tiles_' + name, 'float_tiles.c', set[1], c_args: [arguments, tile_arguments],
                   dependencies: engine_plan),
  ]
endforeach

engine_cpu = declare_dependency(
  link_with: static_library(
    'cpu',
    'attention.c', 'cpu.c', 'experts.c', 'kernels.c', 'matmul.c', 'pages.c', 'peak.c',
    'pool.c', 'product.c', 'recurrent.c', 'rope.c', 'rows.c', 'tiling.c', 'weights.c',
    c_args: kernel_arguments, link_with: kernel_libraries, dependencies: [engine_plan, threads],
  ),
  dependencies: [engine_plan, threads],
)
