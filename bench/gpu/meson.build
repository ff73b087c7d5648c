foreach name, vendor : gpu_vendors
  suites = static_library('suites-' + name,
    vendor['installed'].process('death.cu', 'flag.cu', 'jacobi.cu', 'kernel.cu', 'main.cu',
                               'open.cu', 'scale.cu', 'stream.cu'))
  peers = {name: {'objects': vendor['installed'].process('no_nvshmem.cu'), 'deps': []}}

  if name == 'cuda' and get_option('nvshmem') != ''
    nvshmem = get_option('nvshmem')
    # NVSHMEM's device code is relocatable, so it needs a link step of its own.
    relocatable = custom_target('nvshmem',
      input: 'nvshmem.cu', output: 'nvshmem.o', depfile: 'nvshmem.d',
      command: [nvcc] + toolchains['cuda']['installed_flags'] + device_includes + device_files +
               ['-rdc=true', '-isystem', nvshmem / 'include'])
    linked = custom_target('nvshmem-link',
      input: relocatable, output: 'nvshmem-link.o',
      command: [nvcc, cuda_code['library'], '-dlink', '-Xcompiler=-fPIC', '@INPUT@',
                '-L' + nvshmem / 'lib', '-lnvshmem_device', '-o', '@OUTPUT@'])
    peers += {'nvshmem': {'objects': [relocatable, linked], 'deps': declare_dependency(
      link_args: ['-L' + nvshmem / 'lib', '-lnvshmem_device', '-l:libnvshmem_host.so.3',
                  '-Wl,-rpath,' + nvshmem / 'lib'])}}
  endif

  foreach worker, peer : peers
    executable('muster-bench-' + worker, peer['objects'],
      link_whole: suites,
      link_with: host_suites,
      link_depends: mpi_module,
      dependencies: [peer['deps'], cli_lib, vendor['dep'], vendor['runtime'],
                     cc.find_library('dl', required: false)],
      install: true,
      install_dir: libexec_dir,
      install_rpath: worker_rpath)
  endforeach
endforeach
