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

# What the benchmark workers use too.
cli_base = declare_dependency(
  link_with: static_library('cli_base', 'print.c', 'process.c', 'scratch.c',
    dependencies: [common, jansson]),
  dependencies: [common, jansson])

muster_cli = executable('muster',
  'abort.c',
  'ask.c',
  'autostart.c',
  'bench/attempt.c',
  'bench/bench.c',
  'bench/report.c',
  'bench/report_table.c',
  'bench/suite.c',
  'bench/worker.c',
  'command.c',
  'demo/demo.c',
  'doctor/doctor.c',
  'doctor/findings.c',
  'doctor/host.c',
  'guard.c',
  'inquiry/blockage.c',
  'inquiry/canvass.c',
  'inquiry/explanation.c',
  'inquiry/export.c',
  'inquiry/gather.c',
  'inquiry/history.c',
  'inquiry/incidents.c',
  'inquiry/inquiry.c',
  'inquiry/lateness.c',
  'inquiry/lateness_json.c',
  'inquiry/meetings.c',
  'inquiry/merge_history.c',
  'inquiry/merge_present.c',
  'inquiry/page.c',
  'inquiry/page_charts.c',
  'inquiry/parts.c',
  'inquiry/phrase.c',
  'inquiry/record.c',
  'inquiry/screen.c',
  'inquiry/top.c',
  'inquiry/trace.c',
  'inquiry/why.c',
  'launch.c',
  'locate.c',
  'main.c',
  'metrics.c',
  'mps.c',
  'run.c',
  'status.c',
  'strays.c',
  'table.c',
  'view.c',
  'view_json.c',
  'view_table.c',
  'wait.c',
  c_args: ['-DBIN_TO_LIBEXEC="@0@"'.format(way['bin_to_libexec']),
           '-DBIN_TO_SBIN="@0@"'.format(way['bin_to_sbin'])],
  dependencies: [cli_base, muster_dep, quantity],
  install: true,
  install_rpath: '$ORIGIN' / way['bin_to_lib'])

cli_workers = [] # Those that the Python package carries.
subdir('demo')
subdir('doctor')
