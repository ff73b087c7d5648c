foreach name, vendor : gpu_vendors
  suites = static_library('suites-' + name,
    vendor['installed'].process('allreduce.cu', 'death.cu', 'flag.cu', 'jacobi.cu', 'kernel.cu',
                               'main.cu', 'no_peers.cu', 'open.cu', 'scale.cu', 'stream.cu'))
  workers = {name: {'objects': [], 'link_args': []}}
  objects = []
  link_args = []

  # With -isystem, a copy of a peer's headers in the toolkit would come first.
  if name == 'cuda' and get_option('nccl') != ''
    nccl = get_option('nccl')
    objects += custom_target('nccl',
      input: 'nccl.cu', output: 'nccl.o', depfile: 'nccl.d',
      command: [nvcc] + toolchains['cuda']['installed_flags'] + device_includes + device_files +
               ['-I' + nccl / 'include', '-Xcompiler=-Wno-unused-parameter'])
    link_args += ['-L' + nccl / 'lib', '-l:libnccl.so.2', '-Wl,-rpath,' + nccl / 'lib']
  endif

  if name == 'cuda' and get_option('nvshmem') != ''
    nvshmem = get_option('nvshmem')
    # NVSHMEM's device code is relocatable, so it needs a link step of its own.
    relocatable = custom_target('nvshmem',
      input: 'nvshmem.cu', output: 'nvshmem.o', depfile: 'nvshmem.d',
      command: [nvcc] + toolchains['cuda']['installed_flags'] + device_includes + device_files +
               ['-rdc=true', '-I' + nvshmem / 'include'])
    linked = custom_target('nvshmem-link',
      input: relocatable, output: 'nvshmem-link.o',
      command: [nvcc, cuda_code['library'], '-dlink', '-Xcompiler=-fPIC', '@INPUT@',
                '-L' + nvshmem / 'lib', '-lnvshmem_device', '-o', '@OUTPUT@'])
    objects += [relocatable, linked]
    link_args += ['-L' + nvshmem / 'lib', '-lnvshmem_device', '-l:libnvshmem_host.so.3',
                  '-Wl,-rpath,' + nvshmem / 'lib']
  endif

  # A worker of its own, so that the other one still runs where those libraries are missing.
  if objects.length() > 0
    workers += {'peers': {'objects': objects, 'link_args': link_args}}
  endif

  foreach worker, peer : workers
    executable('muster-bench-' + worker, peer['objects'],
      link_whole: suites,
      link_with: host_suites,
      link_depends: mpi_module,
      dependencies: [declare_dependency(link_args: peer['link_args']),
                     cli_lib, vendor['dep'], vendor['runtime'],
                     cc.find_library('dl', required: false)],
      install: true,
      install_dir: libexec_dir,
      install_rpath: worker_rpath)
  endforeach
endforeach
