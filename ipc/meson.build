# All that a client needs, with no jansson in it.
wire_library = static_library('wire', 'client.c', 'envelope.c', 'keys.c', 'pack.c',
                              'socket_path.c', 'wire.c',
                              c_args: separate_sections, dependencies: [base, zmq, msgpack])
wire = declare_dependency(link_with: wire_library, dependencies: [base, zmq, msgpack])

ipc_library = static_library('ipc', 'body.c', 'launch.c', dependencies: [wire, jansson])
ipc = declare_dependency(link_with: ipc_library, dependencies: [wire, jansson])

subdir('library')
