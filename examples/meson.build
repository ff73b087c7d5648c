executable('host', 'host.c', dependencies: muster_dep)
if open_mpi.found()
  executable('faulty', 'faulty.c', dependencies: open_mpi)
endif

foreach name, vendor : gpu_vendors
  foreach example : ['stream', 'kernel', 'allreduce', 'jacobi']
    executable(example + '-' + name, vendor['compiler'].process(example + '.cu'),
      dependencies: [vendor['dep'], vendor['runtime']])
  endforeach
endforeach
