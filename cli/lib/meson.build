jansson = dependency('jansson')

# Installed programs find each other, and the libraries, by paths from their own folder. Meson
# leaves a folder absolute only if it is outside the prefix, and then it stays so.
way = {}
foreach name, ends : {
  'bin_to_sbin': [get_option('bindir'), get_option('sbindir')],
  'bin_to_libexec': [get_option('bindir'), libexec_dir],
  'bin_to_lib': [get_option('bindir'), get_option('libdir')],
  'libexec_to_lib': [libexec_dir, get_option('libdir')],
}
  up = ''
  foreach level : ends[0].split('/')
    up = up / '..'
  endforeach
  way += {name: (ends[0].startswith('/') ? get_option('prefix') : up) / ends[1]}
endforeach

# For whatever is installed in libexec_dir.
worker_rpath = '$ORIGIN' / way['libexec_to_lib']

# What the commands share. The benchmark uses it too.
cli_lib = declare_dependency(
  link_with: static_library('cli',
    'adapters.c',
    'barrier.c',
    'call_order.c',
    'command.c',
    'departures.c',
    'diagnosis.c',
    'diagnosis_json.c',
    'diagnosis_text.c',
    'examine.c',
    'figures.c',
    'folds.c',
    'frames.c',
    'incidents.c',
    'job_sources.c',
    'jobs.c',
    'lateness.c',
    'launch.c',
    'merge.c',
    'mismatch.c',
    'monitor.c',
    'output.c',
    'remote.c',
    'request.c',
    'selection.c',
    'stacks.c',
    'stragglers.c',
    'supervisor.c',
    'system.c',
    'view.c',
    'wait_graph.c',
    c_args: ['-DBIN_TO_LIBEXEC="@0@"'.format(way['bin_to_libexec']),
             '-DBIN_TO_SBIN="@0@"'.format(way['bin_to_sbin'])],
    dependencies: [common, jansson, muster_dep, quantity,
                   cc.find_library('dl', required: false)]),
  dependencies: [common, jansson, muster_dep])

cli_workers = [] # The worker programs that the Python package carries.
