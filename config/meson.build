yaml = dependency('yaml-0.1')

config = declare_dependency(
  link_with: static_library('config', 'config.c', 'quantity.c', dependencies: [common, yaml]),
  dependencies: [common, yaml])

# quantity.c alone, without libyaml, for the command's options that take a duration.
quantity = declare_dependency(sources: files('quantity.c'))

install_data('alerts.yaml', 'musterd.yaml', install_dir: get_option('datadir') / 'muster')
