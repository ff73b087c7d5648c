configure_file(input: 'musterd.service.in', output: 'musterd.service', configuration: unit_paths,
  install_dir: 'lib/systemd/user')
install_data('musterd.socket', install_dir: 'lib/systemd/user')
