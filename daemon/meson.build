libuv = dependency('libuv')
libsystemd = dependency('libsystemd', required: get_option('systemd'))
microhttpd = dependency('libmicrohttpd', version: '>= 0.9.71', required: get_option('http'))
libdl = cc.find_library('dl', required: false)

daemon_core = declare_dependency(
  link_with: static_library('daemon-core',
    'core/accounts.c',
    'core/admission.c',
    'core/barrier.c',
    'core/clock_offset.c',
    'core/history.c',
    'core/incident_files.c',
    'core/incidents.c',
    'core/job_report.c',
    'core/jobs.c',
    'core/log.c',
    'core/postmortem.c',
    'core/progress.c',
    'core/registry.c',
    'core/report.c',
    'core/script_ranks.c',
    'core/state_files.c',
    dependencies: [config, libuv, threads]),
  dependencies: [config, libuv, threads])

subdir('cluster')

# libmicrohttpd is loaded at run time, so only its headers are needed.
musterd = executable('musterd',
  'connection.c',
  'listener.c',
  'main.c',
  'metrics.c',
  'requests.c',
  'service.c',
  'settings.c',
  cluster_sources,
  c_args: [
    '-DHAVE_CLUSTER=@0@'.format(hiredis.found().to_int()),
    '-DHAVE_HTTP=@0@'.format(microhttpd.found().to_int()),
    '-DHAVE_SYSTEMD=@0@'.format(libsystemd.found().to_int()),
    '-DHAVE_TLS=@0@'.format(openssl.found().to_int()),
  ],
  dependencies: [daemon_core, hiredis, libdl, libsystemd,
                 microhttpd.partial_dependency(compile_args: true, includes: true),
                 openssl.partial_dependency(compile_args: true, includes: true)],
  install: true)
