embed = [import('python').find_installation(), files('setup/embed.py')]

subdir('hub')
subdir('gateway')
subdir('command')
subdir('bench')
