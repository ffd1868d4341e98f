subdir('format')
subdir('text')
subdir('sample/grammar')
subdir('sample')
subdir('chat')
subdir('image')
subdir('plan')
subdir('models')
subdir('cpu')
subdir('gpu')
subdir('cuda')

engine = declare_dependency(
  link_with: static_library('engine', 'engine.c', 'patches.c', 'projector.c', 'spread.c',
                            dependencies: [engine_models, engine_cpu, engine_gpu, engine_image, xxhash]),
  dependencies: [engine_models, engine_cpu, engine_gpu, engine_image, xxhash],
)
