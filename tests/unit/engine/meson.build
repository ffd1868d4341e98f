op_harness = declare_dependency(sources: files('harness.c', 'reference.c'),
                                dependencies: [engine_cpu, engine_gpu])

# The instruction sets that this machine may lack, over SIMDe. Sanitizers leave tiles alone anyway.
emulated = declare_dependency()
if (host_machine.cpu_family() == 'x86_64' and get_option('b_sanitize') == 'none'
    and cc.has_header('simde/x86/avx512/dpbusd.h'))
  emulating = [avx2, '-O1', '-g0', '-Wno-psabi', '-Wno-missing-prototypes',
               '-include', 'tests/unit/engine/emulated.h']
  emulated = declare_dependency(compile_args: '-DEMULATES_X86', link_with: [
    static_library('emulated_avx_vnni', '../../../engine/cpu/quantized_vnni.c', dependencies: engine_plan,
                   c_args: [emulating, '-DBH_VARIANT=emulated_avx_vnni']),
    static_library('emulated_avx512', '../../../engine/cpu/quantized_vnni.c', '../../../engine/cpu/float_tiles.c', dependencies: engine_plan,
                   c_args: [emulating, '-DBH_VARIANT=emulated_avx512', '-DEMULATE_AVX512']),
  ])
endif

unit_tests += {
  'engine/card': [engine_gpu],
  'engine/kernels': [emulated, engine_cpu],
  'engine/ops': [op_harness],
  'engine/placement': [engine_plan],
  'engine/pool': [engine_cpu],
}

executable('embed_probe', 'embed_probe.c', dependencies: [engine, engine_text])
