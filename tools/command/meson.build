# What the commands share: flags, the configuration, and the way to a broker.
command_library = static_library(
  'command',
  'catalog.c', 'configuration.c', 'connection.c', 'preset.c',
  'flags/arguments.c', 'flags/convert.c', 'flags/flag.c', 'flags/help.c', 'flags/lookup.c',
  'flags/table_devices.c',
  'flags/table_model.c', 'flags/table_noted.c', 'flags/table_refused.c', 'flags/table_request.c',
  'flags/table_server.c', 'flags/table_speculation.c', 'flags/tables.c', 'flags/text.c',
  dependencies: [ipc, hub, engine_gpu, dependency('inih')],
)
command = declare_dependency(link_with: command_library, dependencies: [ipc, hub])

programs += {'bulkhead': {
  'sources': files(
    'batch/command.c',
    'batch/flow.c',
    'batch/ledger.c',
    'batch/line.c',
    'batch/progress.c',
    'bench/command.c',
    'bench/steps.c',
    'bench/timing.c',
    'chat.c',
    'completion.c',
    'conversation.c',
    'doctor.c',
    'embed.c',
    'input/cutter.c',
    'input/input.c',
    'inspect.c',
    'keygen.c',
    'main.c',
    'manual.c',
    'outcome.c',
    'perplexity.c',
    'reload.c',
    'run.c',
    'serve.c',
    'status.c',
    'target.c',
    'tokenize.c',
  ),
  'dependencies': [
    command,
    declare_dependency(sources: custom_target(
      input: meson.project_source_root() / 'LICENSE', output: 'licence.c',
      command: [embed, 'bh_licence', '@OUTPUT@', '@INPUT@'])),
    dialects,
    dependency('libedit'),
    xxhash,
    engine,
    engine_text,
  ],
}}
