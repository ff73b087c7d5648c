foreach place, vendor : {'host': {'dep': muster_dep}} + gpu_vendors
  is_gpu = place != 'host'
  cli_workers += executable('muster-doctor-' + place, 'team.c', 'worker.c',
    is_gpu ? vendor['compiler'].process('payload.cu') : [],
    c_args: is_gpu ? ['-DON_GPU'] : [],
    include_directories: root_include,
    dependencies: [muster_dep, threads, vendor['dep'], vendor.get('runtime', [])],
    install: true,
    install_dir: libexec_dir,
    install_rpath: worker_rpath)
endforeach
