# What `muster exec` loads into a job to watch its collectives. The Python package carries these too.
adapters = []

# Only MPI's header is used. The adapter finds the library in the process that it is loaded into.
if get_option('watched_mpi') != ''
  mpi_of_adapter = dependency(get_option('watched_mpi'), include_type: 'system')
elif open_mpi.found()
  mpi_of_adapter = open_mpi
else
  mpi_of_adapter = dependency('mpich', required: get_option('mpi'), include_type: 'system')
endif

adapter_sources = {'nccl': [files('nccl.c'), []]}
if mpi_of_adapter.found()
  adapter_sources += {'mpi': [files('mpi_calls.c', 'mpi_symbols.c', 'mpi_watch.c'),
                              mpi_of_adapter.partial_dependency(compile_args: true, includes: true)]}
endif

# The adapter for MPI names nothing of libmuster, so Meson's --as-needed leaves it only the run path.
foreach name, parts : adapter_sources
  adapters += shared_library('muster-' + name, parts[0],
    include_directories: root_include,
    dependencies: [muster_dep, threads, cc.find_library('dl', required: false), parts[1]],
    c_args: '-fexceptions',
    gnu_symbol_visibility: 'hidden',
    link_args: '-Wl,-z,nodelete', # NCCL unloads its plugin with the last communicator.
    install: true,
    install_dir: libexec_dir,
    install_rpath: worker_rpath)
endforeach
