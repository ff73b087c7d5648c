yaml = dependency('yaml-0.1')
config_sources = files('keys.c', 'load.c', 'parse.c', 'quantity.c')

config = declare_dependency(
  link_with: static_library('config', config_sources, dependencies: [common, yaml]),
  dependencies: [common, yaml])

# For options that take a duration.
quantity = declare_dependency(sources: files('quantity.c'))

install_data('alerts.yaml', 'musterd.yaml', install_dir: get_option('datadir') / 'muster')
