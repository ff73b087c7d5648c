client_include = include_directories('include')

client_map = configure_file(input: 'libmuster.map.in', output: 'libmuster.map',
  configuration: {'VERSION': meson.project_version()})

# NVTX is only headers, which come with the CUDA toolkit. It loads nothing unless a profiler asks.
nvtx = dependency('', required: false)
foreach folder : [cuda_root / 'include', '/usr/include']
  if fs.is_file(folder / 'nvtx3/nvToolsExt.h')
    nvtx = declare_dependency(compile_args: ['-DHAVE_NVTX', '-idirafter', folder],
                              dependencies: cc.find_library('dl', required: false))
    break
  endif
endforeach

libmuster = shared_library('muster',
  files(
    'barrier.c',
    'collectives.c',
    'communicator.c',
    'connection.c',
    'failure.c',
    'launcher.c',
    'marks.c',
    'metrics.c',
    'open.c',
    'options.c',
    'service_thread.c',
    'site.c',
    'snapshot.c',
    'split.c',
    'stamp.c',
    'torch_store.c',
    'wait.c',
    'wait_policy.c',
    'words.c',
  ),
  include_directories: client_include,
  dependencies: [common, nvtx, cc.find_library('dl', required: false)],
  gnu_symbol_visibility: 'hidden',
  # The library's thread and fork handlers must outlive a dlclose().
  link_args: ['-Wl,--version-script=' + meson.current_build_dir() / 'libmuster.map',
              '-Wl,-z,nodelete', '-Wl,-Bsymbolic-functions'],
  link_depends: client_map,
  version: meson.project_version(),
  install: true)

# An archive hides no symbols, and inner names such as clock_sleep would clash with a program's. So
# its objects are first linked into one, in which those names are then made local.
joined = custom_target('joined',
  input: [libmuster.extract_all_objects(recursive: false), common_library, proto_library],
  output: 'joined.o',
  command: [cc.cmd_array(), '-r', '-nostdlib', '@INPUT@', '-o', '@OUTPUT@'])
static_library('muster',
  custom_target('localized',
    input: joined,
    output: 'muster.o',
    command: [find_program('objcopy'), '--localize-hidden', '@INPUT@', '@OUTPUT@']),
  install: true)
static_needs = ['-L' + protobuf_c.get_variable(pkgconfig: 'libdir'), '-lprotobuf-c', '-pthread',
                '-ldl', '-lrt', '-Wl,-z,nodelete']

muster_dep = declare_dependency(link_with: libmuster,
  include_directories: [client_include, proto_include])

install_headers('include/muster.h')
install_subdir('include/muster', install_dir: get_option('includedir'))
pkgconfig.generate(name: 'muster', filebase: 'muster',
  description: 'A barrier that never hangs in silence and says who is late',
  libraries: ['-L${libdir}', '-lmuster'],
  libraries_private: static_needs)
