values = {
  'version': meson.project_version(),
  'libdir': get_option('prefix') / get_option('libdir'),
  'lib_to_include': way['lib_to_include'],
  'vendors': get_option('emulator') ? '' : ' '.join(gpu_vendors.keys()),
  'static_needs': ';'.join(static_needs),
}
foreach name : ['musterConfig.cmake', 'musterConfigVersion.cmake']
  configure_file(input: name + '.in', output: name, configuration: values, format: 'cmake@',
    install_dir: get_option('libdir') / 'cmake/muster')
endforeach
