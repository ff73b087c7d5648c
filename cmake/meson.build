libdir = get_option('prefix') / get_option('libdir')
values = {
  'version': meson.project_version(),
  'libdir': libdir,
  'lib_to_include': run_command('realpath', '-ms', '--relative-to', libdir,
    get_option('prefix') / get_option('includedir'), check: true).stdout().strip(),
  'vendors': get_option('emulator') ? '' : ' '.join(gpu_vendors.keys()),
  'static_needs': ';'.join(static_needs),
}
foreach name : ['musterConfig.cmake', 'musterConfigVersion.cmake']
  configure_file(input: name + '.in', output: name, configuration: values, format: 'cmake@',
    install_dir: get_option('libdir') / 'cmake/muster')
endforeach
