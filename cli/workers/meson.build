# The programs that `muster demo` and `muster doctor` start, for the host and for each vendor.
foreach place, vendor : {'host': {'dep': muster_dep}} + gpu_vendors
  doctor = declare_dependency(sources: 'doctor_host.c')
  if place != 'host'
    kernels = vendor['embedded'].process('doctor_kernels.cu', extra_args: 'doctor_kernels_image')
    doctor = declare_dependency(sources: ['doctor_gpu.c', kernels], dependencies: vendor['layer'])
  endif
  cli_workers += executable('muster-demo-' + place, 'demo.c',
    c_args: place == 'host' ? [] : ['-DON_GPU'],
    include_directories: root_include,
    dependencies: [muster_dep, vendor['dep']],
    install: place == 'host' or not get_option('emulator'),
    install_dir: libexec_dir,
    install_rpath: worker_rpath)
  cli_workers += executable('muster-doctor-' + place, 'doctor_rounds.c',
    include_directories: root_include,
    dependencies: [muster_dep, threads, vendor['dep'], doctor],
    install: place == 'host' or not get_option('emulator'),
    install_dir: libexec_dir,
    install_rpath: worker_rpath)
endforeach
