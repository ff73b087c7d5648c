# The whole package is put together in this folder of the build, so PYTHONPATH can point here. Only
# a wheel's build installs it. Builds with a sanitizer skip it by default, since the sanitizer's
# runtime would have to be loaded before Python.
wanted = get_option('python').disable_auto_if(get_option('b_sanitize') != 'none')
patchelf = find_program('patchelf', required: wanted)
python = import('python').find_installation(required: wanted)
if not patchelf.found() or not python.found()
  subdir_done()
endif
python_headers = python.dependency(version: '>= 3.10', required: wanted, include_type: 'system')
if not python_headers.found() or not cc.has_header('Python.h', dependencies: python_headers,
                                                   required: wanted)
  subdir_done()
endif

extension = shared_module('_native',
  'native/convert.c',
  'native/handle.c',
  'native/module.c',
  'native/waits.c',
  name_prefix: '',
  name_suffix: 'abi3.so',
  include_directories: gpu_include,
  gnu_symbol_visibility: 'hidden',
  dependencies: [python_headers.partial_dependency(compile_args: true, includes: true), muster_dep,
                 common, cc.find_library('dl', required: false)])

custom_target('package',
  input: [extension, libmuster, musterd, muster_cli] + cli_workers + gpu_libraries + adapters,
  output: 'muster',
  depfile: 'package.d',
  command: [find_program('bundle.py'), '@OUTPUT@', '@DEPFILE@', patchelf,
            meson.project_source_root(), '@INPUT@'],
  build_by_default: true,
  install: get_option('wheel'),
  install_dir: python.get_install_dir(pure: false),
  install_tag: 'python-runtime')
