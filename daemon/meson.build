libsystemd = dependency('libsystemd', required: get_option('systemd'))
microhttpd = dependency('libmicrohttpd', version: '>= 0.9.71', required: get_option('http'))
service_deps = [libsystemd]
if microhttpd.found()
  service_deps += [microhttpd.partial_dependency(compile_args: true, includes: true),
                   cc.find_library('dl', required: false)]
endif

subdir('cluster')

musterd = executable('musterd',
  'account.c',
  'barrier.c',
  'bearings.c',
  cluster_sources,
  'connection.c',
  'disposal.c',
  'ended.c',
  'endpoint.c',
  'evidence.c',
  microhttpd.found() ? 'exporter.c' : 'exporter_absent.c',
  'history.c',
  'history_report.c',
  'idle.c',
  'incident_folder.c',
  'incident_writer.c',
  'journal.c',
  'listener.c',
  'listing.c',
  'log.c',
  'main.c',
  libsystemd.found() ? 'manager.c' : 'manager_absent.c',
  'metrics.c',
  'note_queue.c',
  'notes.c',
  'on_demand.c',
  'outcome.c',
  'part.c',
  'parting.c',
  'postmortem.c',
  'progress.c',
  'registry.c',
  'reload.c',
  'report.c',
  'ring.c',
  'seating.c',
  'session.c',
  'settings.c',
  'shell_ranks.c',
  'spread.c',
  'tally.c',
  'watch.c',
  dependencies: [config, common, dependency('libuv'), dependency('threads'), hiredis, service_deps],
  install: true)
