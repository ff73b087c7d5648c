# Device code is compiled by plain commands, the same way for both vendors. `gpu_vendors` maps
# 'cuda' and 'hip' to what other folders need:
#   dep        libmuster-cuda or libmuster-hip, for C programs
#   compiler   a generator that turns .cu files into objects, for few cards, to build quickly
#   installed  as `compiler`, for all the cards that the library is built for
#   runtime    what a program with such objects links
#   embedded   a generator that compiles a .cu file for the library's cards, and embeds the module
#              in a C file: vendor['embedded'].process('kernels.cu', extra_args: 'SYMBOL')
#   layer      what a program needs to use vendor.h itself
gpu_include = include_directories('include')
device_includes = []
foreach folder : ['.', 'proto/include', 'client/include', 'gpu/include']
  device_includes += '-I' + meson.project_source_root() / folder
endforeach
device_files = ['-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@']

# A generator runs one command, so a shell script compiles and then embeds. The script's arguments:
# EMBED SYMBOL OUTPUT COMPILE...
compile_and_embed = ['-c', 'embed=$1 symbol=$2 output=$3; shift 3; "$@" -o "$output.bin" && ' +
                           '"$embed" --align=4096 "$symbol" "$output" "$output.bin"',
                     'sh', embed.full_path(), '@EXTRA_ARGS@', '@OUTPUT@']

if not get_option('emulator')
  toolchains = {}
  subdir('cuda')
  subdir('hip')
endif

gpu_sources = files(
  'connect.c',
  'deadlines.c',
  'host_wait.c',
  'open.c',
  'parked.c',
  'probe.c',
  'registry.c',
  'routes.c',
  'step.c',
  'stream.c',
  'timer_thread.c',
)

gpu_vendors = {}
gpu_libraries = []
foreach name, toolchain : toolchains
  embedded = generator(find_program('sh'),
    arguments: compile_and_embed + toolchain['compiler'].full_path() + toolchain['image_flags'] +
               device_includes + ['-MD', '-MF', '@DEPFILE@', '@INPUT@'],
    output: '@BASENAME@.c',
    depfile: '@BASENAME@.d',
    depends: toolchain.get('depends', []))

  layer = declare_dependency(
    link_with: static_library('vendor-' + name, toolchain['source'],
      dependencies: [common, muster_dep, toolchain['host']],
      gnu_symbol_visibility: 'hidden'),
    dependencies: common)
  library = shared_library('muster-' + name, gpu_sources,
    embedded.process('kernels.cu', extra_args: 'kernels_image'),
    include_directories: gpu_include,
    dependencies: [layer, muster_dep],
    gnu_symbol_visibility: 'hidden',
    link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'libmuster-gpu.map',
                '-Wl,-z,nodelete', '-Wl,-Bsymbolic-functions'],
    link_depends: 'libmuster-gpu.map',
    version: meson.project_version(),
    install_rpath: '$ORIGIN',
    install: not get_option('emulator'))
  pkgconfig.generate(name: 'muster-' + name, filebase: 'muster-' + name,
    description: 'Muster for @0@ ranks'.format(name.to_upper()),
    requires: 'muster',
    libraries: ['-L${libdir}', '-lmuster-' + name])

  gpu_libraries += library
  vendor = {
    'dep': declare_dependency(link_with: library, include_directories: gpu_include,
                              dependencies: muster_dep),
    'runtime': toolchain['runtime'],
    'embedded': embedded,
    'layer': layer,
  }
  foreach use, flags : {'compiler': toolchain['flags'], 'installed': toolchain['installed_flags']}
    vendor += {use: generator(toolchain['compiler'],
      arguments: flags + device_includes + ['@EXTRA_ARGS@'] + device_files,
      output: '@BASENAME@.o',
      depfile: '@BASENAME@.d')}
  endforeach
  gpu_vendors += {name: vendor}
endforeach

if gpu_vendors.keys().length() > 0
  install_subdir('include/muster', install_dir: get_option('includedir'))
endif
