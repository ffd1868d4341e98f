unit_tests += {
  'broker/blame': [broker],
  'broker/configuration': [broker],
  'broker/index': [broker],
  'broker/layout': [broker],
  'broker/queue': [broker],
  'broker/routing': [broker],
}

executable('stand_in', 'stand_in.c', dependencies: ipc)
foreach name : ['memory_kills', 'poison']
  shared_module(name, name + '.c', name_prefix: '', override_options: ['b_sanitize=none'],
                dependencies: [cc.find_library('dl', required: false),
                               jansson.partial_dependency(compile_args: true),
                               zmq.partial_dependency(compile_args: true)])
endforeach
