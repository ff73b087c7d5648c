hiredis = dependency('hiredis', version: '>= 0.14', required: get_option('cluster'))
cluster_sources = files('absent.c')
if hiredis.found()
  cluster_sources = [
    files('cluster.c', 'envoy.c', 'line.c', 'lookout.c', 'roster.c', 'ruling.c', 'share.c',
          'store.c'),
    custom_target(input: ['embed.py', 'join.lua', 'step.lua'], output: 'scripts.h',
                  command: [find_program('python3'), '@INPUT0@', '@OUTPUT@', '@INPUT1@',
                            '@INPUT2@'])]
endif
