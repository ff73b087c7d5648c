executable('host', 'host.c', dependencies: muster_dep)
