broker_library = static_library(
  'broker',
  'blame.c', 'budget.c', 'configuration.c', 'gateway.c', 'index.c', 'listen.c', 'loop.c',
  'admission.c', 'layout.c', 'probe.c',
  'models.c', 'peers.c', 'queue.c', 'recovery.c', 'regions.c', 'reload.c', 'requests.c',
  'routing.c', 'spawn.c', 'status.c', 'watchdog.c', 'workers.c',
  'ledger.c', 'notify.c',
  dependencies: [ipc, xxhash],
)
broker = declare_dependency(link_with: broker_library, dependencies: [ipc, xxhash, math])

programs += {'bulkhead-broker': {'sources': files('main.c'), 'dependencies': [broker]}}
