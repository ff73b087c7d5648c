hiredis = dependency('hiredis', version: '>= 0.14', required: get_option('cluster'),
                     include_type: 'system')
tls = get_option('tls').require(hiredis.found() and hiredis.version().version_compare('>= 1.0'),
                                error_message: 'TLS to the store needs hiredis 1.0 or later')
# OpenSSL is loaded at run time, so only its headers are needed.
openssl = dependency('openssl', version: '>= 3.0', required: tls)

cluster_sources = []
if hiredis.found()
  cluster_sources = files(
    'canvass.c',
    'cluster.c',
    'failures.c',
    'group.c',
    'heartbeat.c',
    'host_state.c',
    'marks.c',
    'membership.c',
    'messages.c',
    'partial.c',
    'private_store.c',
    'proxy.c',
    'proxy_thread.c',
    'restart.c',
    'spin.c',
    'status.c',
    'store.c',
    'survey.c',
    'tls.c',
  )
  scripts = {
    'join': ['common.lua', 'join.lua'],
    'step': ['step.lua'],
    'heartbeat': ['step.lua', 'common.lua', 'heartbeat.lua'],
  }
  foreach name, parts : scripts
    cluster_sources += custom_target(input: parts, output: name + '_lua.c',
                                     command: [embed, name + '_lua', '@OUTPUT@', '@INPUT@'])
  endforeach
endif
