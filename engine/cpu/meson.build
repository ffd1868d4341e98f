# Vectors wider than the baseline's registers never cross a call, so their ABI does not matter.
kernel_arguments = ['-O3', cc.get_supported_arguments('-Wno-psabi', '-Wno-pass-failed')]
# Tiles are unrolled templates, which instrumenting would make slow both to compile and to run. They
# touch only the panels, prepared rows and sums that instrumented code hands them, and the kernel
# tests put guard pages around those.
# Following their variables for a debugger would double the time to compile them.
tile_arguments = get_option('b_sanitize') == 'none' ? [] : ['-fno-sanitize=all']
tile_arguments += get_option('debug') ? ['-g1'] : []

# name: the flags, the kernels for arrays, and the tiles. kernels.c says what each set borrows.
instruction_sets = {'plain': [[], ['floats.c'], ['float_tiles.c', 'quantized_plain.c']]}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  avx512 = ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mavx512vnni']
  instruction_sets += {
    'avx2': [avx2, ['floats.c'], ['float_tiles.c', 'quantized_avx2.c']],
    'avx_vnni': [avx2 + ['-mavxvnni'], [], ['quantized_vnni.c']],
    'avx512': [avx2 + avx512, [], ['float_tiles.c', 'quantized_vnni.c']],
  }
elif host_machine.cpu_family() == 'aarch64'
  instruction_sets += {
    'neon': [[], [], ['quantized_neon.c']],
    'dotprod': [['-march=armv8.2-a+dotprod'], [], ['quantized_neon.c']],
    'i8mm': [['-march=armv8.2-a+dotprod+i8mm'], [], ['quantized_neon.c']],
  }
endif

kernel_libraries = []
foreach name, set : instruction_sets
  arguments = [kernel_arguments, set[0], '-DBH_VARIANT=' + name]
  if set[1] != []
    kernel_libraries += static_library('floats_' + name, set[1], c_args: arguments,
                                       dependencies: engine_plan)
  endif
  kernel_libraries += static_library('tiles_' + name, set[2], c_args: [arguments, tile_arguments],
                                     dependencies: engine_plan)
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
