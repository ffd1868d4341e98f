cmocka = dependency('cmocka')

# 'folder/name': dependencies. The test's source is folder/name.c; each folder adds its rows.
unit_tests = {}
foreach folder : ['base', 'ipc', 'broker', 'format', 'text', 'sample', 'grammar', 'chat', 'engine',
                  'image', 'probe', 'request', 'worker', 'gateway', 'command', 'cuda', 'vulkan']
  subdir(folder)
endforeach

foreach path, dependencies : unit_tests
  name = path.underscorify()
  test(name, executable(name, path + '.c', dependencies: [dependencies, cmocka]),
       workdir: meson.project_source_root(), timeout: 300)
endforeach
