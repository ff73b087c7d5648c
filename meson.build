project('muster', 'c',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
pkgconfig = import('pkgconfig')
libexec_dir = get_option('libexecdir') / 'muster'

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DMUSTER_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments(
    '-Wshadow', '-Wconversion', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wformat=2',
    '-Wvla', '-Wundef',
    '-Wno-format-truncation', # Messages are cut to their buffers on purpose.
    '-Wno-tsan', # It ignores fences. Ours order futex wakes and reads of self-checking words.
  ),
  language: 'c')

# Inner headers are included by their path from here, as in "proto/segment.h".
root_include = include_directories('.')
# Before glibc 2.34, timers and shm_open() are in a library of their own.
threads = [dependency('threads'), cc.find_library('rt')]

fs = import('fs')
embed = find_program('tools/embed.py')

# A distribution's CUDA toolkit is in the system's folders, and NVIDIA's is beside its nvcc. It is
# looked for even with -Dcuda=disabled, since the host library takes NVTX from it.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda').enabled())
cuda_root = '/usr/local/cuda'
if nvcc.found()
  cuda_root = fs.parent(fs.parent(
    run_command('realpath', nvcc.full_path(), check: true).stdout().strip()))
endif
conda_target = cuda_root / 'targets' / host_machine.cpu_family() + '-linux'
if not fs.exists(cuda_root / 'include/cuda.h') and fs.exists(conda_target)
  cuda_root = conda_target
endif

# What is installed finds the rest of the install by paths from its own folder. Meson
# leaves a folder absolute only if it is outside the prefix, and then it stays so.
way = {}
foreach name, ends : {
  'bin_to_sbin': [get_option('bindir'), get_option('sbindir')],
  'bin_to_libexec': [get_option('bindir'), libexec_dir],
  'bin_to_lib': [get_option('bindir'), get_option('libdir')],
  'lib_to_include': [get_option('libdir'), get_option('includedir')],
  'libexec_to_lib': [libexec_dir, get_option('libdir')],
}
  up = ''
  foreach level : ends[0].split('/')
    up = up / '..'
  endforeach
  way += {name: (ends[0].startswith('/') ? get_option('prefix') : up) / ends[1]}
endforeach

subdir('proto')
subdir('common')
subdir('config')
subdir('daemon')
subdir('client')
if get_option('emulator')
  subdir('tests/emulator')
endif
subdir('gpu')
subdir('cmake')
subdir('cli/lib')
subdir('bench')
subdir('adapters')
subdir('adapters/python')
subdir('cli')
subdir('systemd')
if get_option('manual')
  subdir('manual')
endif
subdir('python')
if get_option('examples')
  subdir('examples')
endif
if get_option('tests')
  subdir('tests')
endif
