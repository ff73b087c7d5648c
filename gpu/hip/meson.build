hipcc = find_program('hipcc', '/opt/rocm/bin/hipcc', required: get_option('hip'))
if not hipcc.found()
  subdir_done()
endif

# A distribution's ROCm is in the system's folders, and AMD's is beside its hipcc.
hip_root = fs.parent(fs.parent(
  run_command('realpath', hipcc.full_path(), check: true).stdout().strip()))
hip_args = ['-D__HIP_PLATFORM_AMD__']
if hip_root != '/usr'
  hip_args += ['-isystem', hip_root / 'include']
endif
# Only tests, examples and benchmarks link the runtime, and a wheel has none of those.
hip_runtime = declare_dependency()
if not get_option('wheel')
  hip_runtime = cc.find_library('amdhip64', dirs: hip_root / 'lib', required: get_option('hip'))
endif
if not hip_runtime.found() or not cc.check_header('hip/hip_runtime_api.h', args: hip_args,
                                                  required: get_option('hip'))
  subdir_done()
endif
hip_major = cc.get_define('HIP_VERSION_MAJOR', prefix: '#include <hip/hip_version.h>',
                          args: hip_args).to_int()

# AMD has no counterpart of PTX, so each card needs its own code. In each pair below, the first card
# has warps of 64 lanes and the second of 32.
hip_archs = get_option('archs_hip')
if hip_archs.length() == 0
  hip_archs = ['gfx90a', 'gfx1030']
  hip_archs += hip_major >= 6 ? ['gfx942', 'gfx1100'] : []
  hip_archs += hip_major >= 7 ? ['gfx950', 'gfx1201'] : []
endif

# Left to itself, hipcc hands over to nvcc where that is installed too, and litters /tmp.
hipcc_flags = ['HIP_PLATFORM=amd', 'TMPDIR=' + meson.current_build_dir(), hipcc.full_path(),
               '-x', 'hip', '-std=c++17', '-O3', '-fPIC', '-Wall', '-Wextra',
               '-Wno-unused-command-line-argument']
foreach arch : hip_archs
  hipcc_flags += '--offload-arch=' + arch
endforeach
if hip_major >= 6
  hipcc_flags += '-mcode-object-version=5' # The newest that ROCm 6.0 loads.
endif
if get_option('werror')
  hipcc_flags += '-Werror'
endif

hip_object_flags = hipcc_flags + ['-c', '-include', meson.current_source_dir() / 'cuda_names.h']

toolchains += {'hip': {
  'source': files('vendor.c'),
  'host': declare_dependency(compile_args: hip_args,
                             dependencies: cc.find_library('dl', required: false)),
  'compiler': find_program('env'),
  'image_flags': hipcc_flags + ['--genco'],
  'flags': hip_object_flags,
  'installed_flags': hip_object_flags,
  'runtime': declare_dependency(
    dependencies: [hip_runtime, cc.find_library('stdc++'), cc.find_library('m'), threads]),
}}
