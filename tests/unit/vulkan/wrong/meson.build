# The module with a wrong `conv`. Words made here are found before the product's.
words = custom_target('wrong_conv', input: shaders['conv'][0], output: 'conv.words', depfile: 'conv.d',
                      command: [glslc, '-I', meson.current_source_dir(), glslc_arguments,
                                glslc_to_words])
shared_module('bulkhead-vulkan', words, embedded_shaders, dependencies: engine_vulkan)
