if not libsystemd.found()
  subdir_done()
endif

# systemd looks in lib/, whatever the platform's libdir is.
unit_paths = {'bindir': get_option('prefix') / get_option('bindir')}
configure_file(input: 'musterd.service.in', output: 'musterd.service', configuration: unit_paths,
  install_dir: 'lib/systemd/system')
install_data('musterd.socket', install_dir: 'lib/systemd/system')
install_data('muster.sysusers', rename: 'muster.conf', install_dir: 'lib/sysusers.d')
subdir('user')
