puppet_deps = [muster_dep, threads, dependency('jansson'), cc.find_library('dl', required: false)]

puppet_core = static_library('puppet_core',
  'fake_clock.c',
  'puppet.c',
  'puppet_barrier.c',
  'puppet_collectives.c',
  'puppet_marks.c',
  'puppet_process.c',
  'puppet_run.c',
  'puppet_words.c',
  include_directories: root_include,
  dependencies: puppet_deps)

puppet_dep = declare_dependency(
  link_with: puppet_core,
  include_directories: include_directories('.'),
  dependencies: puppet_deps)

executable('puppet', 'puppet_main.c', dependencies: puppet_dep)
executable('nccl_puppet', 'nccl_puppet.c', include_directories: root_include,
  dependencies: puppet_dep)
executable('counting_puppet', 'counting_puppet.c',
  c_args: get_option('b_sanitize') == 'none' ? [] : ['-DHAS_SANITIZER'],
  dependencies: puppet_dep)

shared_module('faulty_wait', 'faulty_wait.c', name_prefix: '',
  dependencies: [muster_dep.partial_dependency(includes: true),
                 cc.find_library('dl', required: false)])

executable('awkward_rank', 'awkward_rank.c', dependencies: [muster_dep, threads])

shared_module('slow_disk', 'slow_disk.c', name_prefix: '')
shared_module('stuck_lookup', 'stuck_lookup.c', name_prefix: '')

if nvtx.found()
  shared_module('nvtx_logger', 'nvtx_logger.c', name_prefix: '', dependencies: nvtx)
endif

if open_mpi.found()
  executable('mpi_job', 'mpi_job.c', dependencies: [open_mpi, threads])
  # Tests compile it for each MPI. It is here for the warnings and the linter.
  executable('mpi_barrier', 'mpi_barrier.c', dependencies: [muster_dep, open_mpi, threads])
  shared_module('mpi_job_module', 'mpi_job.c', name_prefix: '', dependencies: [open_mpi, threads])
  shared_module('mpi_tool', 'mpi_tool.c', name_prefix: '', dependencies: open_mpi)
endif
