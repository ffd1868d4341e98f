# What an installation has besides programs and libraries.
data = get_option('datadir')
documents = data / 'doc/bulkhead'
root = meson.project_source_root()

install_data(root / 'LICENSE', root / 'README.md', install_dir: documents)
install_subdir(root / 'docs', install_dir: documents)
install_data('haproxy.cfg', 'kubernetes.yaml', 'bulkhead.default',
             install_dir: documents / 'examples')

configure_file(
  input: 'bulkhead.service.in', output: 'bulkhead.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')},
  install_dir: 'lib/systemd/system',
)

# The command prints these itself, so a build for another machine goes without them.
if meson.can_run_host_binaries()
  foreach name, recipe : {
    'bulkhead.1': [['manual'], get_option('mandir') / 'man1'],
    'bulkhead': [['completion', 'bash'], data / 'bash-completion/completions'],
    '_bulkhead': [['completion', 'zsh'], data / 'zsh/site-functions'],
    'bulkhead.fish': [['completion', 'fish'], data / 'fish/vendor_completions.d'],
  }
    custom_target('printed-' + name, output: name, command: [built['bulkhead'], recipe[0]],
                  capture: true, install: true, install_dir: recipe[1])
  endforeach
endif
