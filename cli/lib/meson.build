jansson = dependency('jansson')

# For whatever is installed in libexec_dir.
worker_rpath = '$ORIGIN' / way['libexec_to_lib']

# What the commands share. The benchmark uses it too.
cli_lib = declare_dependency(
  link_with: static_library('cli',
    'adapters.c',
    'autostart.c',
    'barrier.c',
    'call_order.c',
    'canvass.c',
    'command.c',
    'daemons.c',
    'departures.c',
    'diagnosis.c',
    'diagnosis_json.c',
    'diagnosis_text.c',
    'examine.c',
    'figures.c',
    'folds.c',
    'frames.c',
    'incidents.c',
    'job_daemon.c',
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
