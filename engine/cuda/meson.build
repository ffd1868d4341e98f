# nvcc runs as a plain command. Meson's own support for it would need nvcc at every configuration,
# and would pass it the flags of the C compiler.
cuda_names = ['attention', 'blas', 'experts', 'flash', 'gemv', 'lookup', 'module', 'ops', 'product',
              'recurrent', 'rope', 'rows', 'select', 'tiles']
# Only `bh_gpu_module` is exported.
cuda_link_arguments = ['-Wl,--exclude-libs,ALL']

# Sanitizers do not reach into nvcc's code.
cuda_module = {}
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', '/opt/cuda/bin/nvcc',
                    required: get_option('cuda').disable_auto_if(get_option('b_sanitize') != 'none'))
if not nvcc.found()
  subdir_done()
endif

toolkit = run_command(files('toolkit.sh'), nvcc, get_option('nvcc_architectures'), check: false)
if toolkit.returncode() != 0
  assert(not get_option('cuda').enabled(), toolkit.stderr())
  warning('Building without CUDA: ' + toolkit.stderr())
  subdir_done()
endif
cuda_library_folder = toolkit.stdout().split('\n')[0]
nvcc_architectures = toolkit.stdout().split('\n')[1].split()
summary('CUDA kernels for', ' '.join(nvcc_architectures))

ccache = find_program('ccache', required: false)
nvcc_command = (ccache.found() ? [ccache] : []) + [
  nvcc, '-std=c++17', '-O2', '-I@SOURCE_ROOT@',
  '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra,-Wno-missing-field-initializers',
]
if get_option('werror')
  nvcc_command += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif
foreach number : nvcc_architectures
  nvcc_command += '-gencode=arch=compute_@0@,code=sm_@0@'.format(number)
endforeach
# Newer GPUs compile this when they first meet it.
nvcc_command += '-gencode=arch=compute_@0@,code=compute_@0@'.format(nvcc_architectures[-1])

cuda_objects = []
foreach name : cuda_names
  cuda_objects += custom_target(
    input: name + '.cu', output: name + '.o', depfile: name + '.d',
    command: [nvcc_command, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach

# The runtime is linked statically, so that the module loads where nothing of CUDA is installed.
cuda_module = {
  'sources': cuda_objects,
  'dependencies': [engine_plan, threads, dependency('dl'), cc.find_library('rt')],
  'link_args': [cuda_link_arguments, cuda_library_folder / 'libcudart_static.a', '-lstdc++'],
  'build_rpath': cuda_library_folder,
  'install_rpath': cuda_library_folder,
}
