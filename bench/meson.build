# `muster bench`, which the `muster` program links.
bench_command = static_library('bench', 'command.c', 'report.c', 'runner.c', dependencies: cli_lib)

# The workers that it starts.
host_suites = static_library('host_suites',
  'host/death.c',
  'host/latency.c',
  'host/overhead.c',
  'host/support.c',
  dependencies: [cli_lib])

host_workers = {'host': []}
# `muster bench` knows only Open MPI's mpirun.
open_mpi = dependency('ompi-c', required: get_option('mpi'), include_type: 'system')
mpi_module = []
if open_mpi.found()
  host_workers += {'mpi': [declare_dependency(compile_args: '-DWITH_MPI', sources: 'mpi_peers.c',
                                              dependencies: open_mpi)]}
  mpi_module = shared_module('muster-bench-mpi', 'mpi_peers.c',
    name_prefix: '',
    dependencies: [common.partial_dependency(includes: true), open_mpi],
    install: true,
    install_dir: libexec_dir)
endif

foreach name, peers : host_workers
  worker = executable('muster-bench-' + name, 'host/main.c',
    link_with: host_suites,
    dependencies: [cli_lib] + peers,
    install: true,
    install_dir: libexec_dir,
    install_rpath: worker_rpath)
  cli_workers += name == 'host' ? worker : []
endforeach

if open_mpi.found() # trials.py runs it, and looks for its lines in stacks.
  executable('trial-rank', 'trial_rank.c',
    c_args: '-g',
    dependencies: [open_mpi, cc.find_library('m', required: false)])
endif

executable('adapter-cost', 'adapter_cost.c',
  c_args: open_mpi.found() ? '-DWITH_MPI' : [],
  include_directories: root_include,
  dependencies: [muster_dep, open_mpi, cc.find_library('dl', required: false)])

if not get_option('emulator') # Its times would mean nothing.
  subdir('gpu')
endif
