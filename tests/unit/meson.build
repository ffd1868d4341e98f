cmocka = dependency('cmocka')

# 'folder/name': dependencies. The test's source is folder/name.c; each folder adds its rows.
unit_tests = {}
foreach folder : ['base', 'ipc', 'broker', 'format', 'text', 'sample', 'grammar', 'chat', 'engine',
                  'image', 'probe', 'request', 'worker', 'gateway', 'command', 'vulkan']
  subdir(folder)
endforeach

unit_programs = {}
foreach path, dependencies : unit_tests
  name = path.underscorify()
  unit_programs += {name: executable(name, path + '.c', dependencies: [dependencies, cmocka])}
  test(name, unit_programs[name], workdir: meson.project_source_root(), timeout: 300)
endforeach

# These run some of the programs above again, on a device.
subdir('cuda')
