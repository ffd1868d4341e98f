unit_tests += {'sample/depth': [engine_sample], 'sample/sampler': [engine_sample]}
executable('sample_speed', 'speed.c', dependencies: [engine_sample])
