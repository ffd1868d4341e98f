# The module with shaders/subgroup.glsl replaced. Words made here are found before the product's.
words = []
foreach name : ['attention', 'attention_splits', 'delta', 'gemv', 'gemv_dot', 'norm', 'rope', 'route',
                'stage']
  if name in shaders
    words += custom_target('wide_' + name, input: shaders[name][0], output: name + '.words',
                           depfile: name + '.d',
                           command: [glslc, '-I', meson.current_source_dir(), glslc_arguments,
                                     shaders[name][1], glslc_to_words])
  endif
endforeach
shared_module('bulkhead-vulkan', words, embedded_shaders, dependencies: engine_vulkan)
