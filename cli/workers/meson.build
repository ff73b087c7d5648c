# The programs that `muster demo` and `muster doctor` start: one of each for the host, and for each vendor.
foreach place, vendor : {'host': {'dep': muster_dep}} + gpu_vendors
  doctor = declare_dependency(sources: 'doctor_host.c')
  if place != 'host'
    image = custom_target('doctor-kernels-' + place,
      input: 'doctor_kernels.cu',
      output: 'kernels-@0@.bin'.format(place),
      depfile: 'kernels-@0@.d'.format(place),
      depends: toolchains[place].get('depends', []),
      command: vendor['image'])
    embedded = custom_target('doctor-embed-' + place,
      input: image,
      output: 'kernels-@0@.c'.format(place),
      command: [embed, '--align=4096', 'doctor_kernels_image', '@OUTPUT@', '@INPUT@'])
    doctor = declare_dependency(sources: ['doctor_gpu.c', embedded], dependencies: vendor['layer'])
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
