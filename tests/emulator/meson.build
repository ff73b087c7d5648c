# Gives gpu/ its toolchains, in place of nvcc's and hipcc's. Nothing here is installed.
assert(not get_option('wheel'), 'A wheel cannot have the emulator')
add_languages('cpp', native: false)
emulator_include = meson.current_source_dir() / 'include'

# The sanitizers cannot follow its fibers.
emulator = shared_library('emulator',
  'context.cc',
  'driver.cc',
  'kernel.cc',
  'machine.cc',
  'memory.cc',
  'runtime.cc',
  include_directories: 'include',
  implicit_include_directories: false,
  dependencies: [dependency('boost', modules: 'context'), threads,
                 cc.find_library('dl', required: false)],
  override_options: ['cpp_std=gnu++17', 'b_sanitize=none', 'b_coverage=false'])

# The libraries find it under these names, once this folder is in LD_LIBRARY_PATH.
foreach name : ['libcuda.so.1', 'libnvidia-ml.so.1', 'libamdhip64.so.7']
  custom_target(name, input: emulator, output: name, build_by_default: true,
    command: ['ln', '-sf', '@PLAINNAME@', '@OUTPUT@'])
endforeach

emulated_compiler = meson.get_compiler('cpp').cmd_array() + ['-std=gnu++17', '-I' + emulator_include]
dialects = {
  'cuda': ['-include', 'cuda_runtime.h'],
  'hip': ['-D__HIPCC__', '-include', 'gpu/hip/cuda_names.h'],
}

# For tests that compile programs of their own: the command, with a line for each word.
configure_file(output: 'cuda-command.txt', capture: true,
  command: ['printf', '%s\n'] + emulated_compiler + dialects['cuda'])

emulated_flags = emulated_compiler + [
  '-O1', '-g1', '-fPIC', '-Wall', '-Wextra', '-Wno-unknown-pragmas']
emulated_flags += get_option('werror') ? ['-Werror'] : []
emulated_flags += get_option('b_coverage') ? ['--coverage', '-fprofile-update=atomic'] : []
# Kernels get the checks that need no stack of their own. ThreadSanitizer has none such.
if get_option('b_sanitize').contains('address')
  emulated_flags += ['-fsanitize=address,undefined', '--param=asan-stack=0']
endif

toolchains = {}
foreach name, dialect : dialects
  flags = emulated_flags + dialect + '-c'
  toolchains += {name: {
    'source': files('../../gpu' / name / 'vendor.c'),
    'host': declare_dependency(compile_args: '-I' + emulator_include,
                               dependencies: cc.find_library('dl', required: false)),
    'compiler': find_program('compile.py'),
    'image_flags': emulated_flags + dialect + ['-shared', '-Wl,--no-as-needed', emulator.full_path()],
    'depends': emulator,
    'flags': flags,
    'installed_flags': flags,
    'runtime': declare_dependency(link_with: emulator,
      dependencies: [cc.find_library('stdc++'), cc.find_library('m'), threads]),
  }}
endforeach
