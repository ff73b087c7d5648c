# systemd looks in lib/, whatever the platform's libdir is.
configure_file(
  input: 'musterd.service.in',
  output: 'musterd.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')},
  install_dir: 'lib/systemd/system')

install_data('muster.sysusers', rename: 'muster.conf', install_dir: 'lib/sysusers.d')
