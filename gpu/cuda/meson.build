if get_option('cuda').disabled() or not nvcc.found()
  subdir_done()
endif
cuda_version = run_command(nvcc, '--version', check: true).stdout().split('release ')[1].split(',')[0]
if cuda_version.version_compare('< 12.0')
  assert(not get_option('cuda').enabled(), 'CUDA 12 or later is needed, and nvcc is ' + cuda_version)
  warning('Not building for CUDA: 12 or later is needed, and nvcc is ' + cuda_version)
  subdir_done()
endif

cuda_headers = []
if cuda_root != '/usr' and fs.exists(cuda_root / 'include/cuda.h')
  cuda_headers = ['-isystem', cuda_root / 'include']
endif

# What is installed gets code for every current card (the code for 8.0 also runs on 8.6 and 8.9).
# Tests and examples get code for fewer cards, to build quickly. Both get PTX, which the driver
# compiles for other cards.
known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
cuda_code = {}
foreach use, usual : {'library': ['70', '75', '80', '90', '100', '120'],
                      'programs': ['75', '90']}
  flags = []
  foreach arch : get_option('archs_cuda').length() > 0 ? get_option('archs_cuda') : usual
    if known.contains('sm_' + arch)
      flags += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
      newest = arch
    endif
  endforeach
  assert(flags.length() > 0, 'nvcc knows none of archs_cuda; see nvcc --list-gpu-code')
  cuda_code += {use: flags + '-gencode=arch=compute_@0@,code=compute_@0@'.format(newest)}
endforeach
if get_option('archs_cuda').length() == 0
  cuda_code += {'programs': cuda_code['programs'] + '-gencode=arch=compute_75,code=compute_75'}
endif

nvcc_flags = ['-std=c++17', '-O3', '-Xcompiler=-fPIC,-Wall,-Wextra', '-Wno-deprecated-gpu-targets']
if get_option('werror')
  nvcc_flags += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif

toolchains += {'cuda': {
  'source': files('vendor.c'),
  'host': declare_dependency(compile_args: cuda_headers,
                             dependencies: cc.find_library('dl', required: false)),
  'compiler': nvcc,
  'image_flags': nvcc_flags + cuda_code['library'] + ['--fatbin', '-Xfatbin=-compress-all'],
  'flags': nvcc_flags + cuda_code['programs'] + ['-c'],
  'installed_flags': nvcc_flags + cuda_code['library'] + ['-c', '-Xfatbin=-compress-all'],
  'runtime': declare_dependency(dependencies: [
    cc.find_library('cudart_static', dirs: [cuda_root / 'lib64', cuda_root / 'lib']),
    cc.find_library('stdc++'), cc.find_library('m'), cc.find_library('dl', required: false),
    cc.find_library('rt', required: false), threads]),
}}
