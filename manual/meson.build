# The programs are run for their help, so a cross build or a sanitizer's goes without.
if not meson.can_run_host_binaries() or get_option('b_sanitize') != 'none'
  subdir_done()
endif

generate = [find_program('generate.py'), meson.project_version()]
headers = files('../client/include/muster.h', '../gpu/include/muster/gpu.h',
                '../client/include/muster/collectives.h', '../client/include/muster/mpi.h',
                '../proto/include/muster/code.h', '../proto/include/muster/types.h')
foreach name, page : {
  'muster.1': [muster_cli, get_option('mandir') / 'man1'],
  'musterd.8': [[musterd, files('../config/musterd.yaml')], get_option('mandir') / 'man8'],
  'libmuster.3': [files('../examples/host.c') + headers, get_option('mandir') / 'man3'],
  'muster': [muster_cli, get_option('datadir') / 'bash-completion/completions'],
}
  custom_target('manual-' + name,
    input: page[0],
    output: name,
    command: generate + ['@OUTPUT@', '@INPUT@'],
    depend_files: ['completion.bash', 'helptext.py', 'pages.py'],
    env: {'PYTHONDONTWRITEBYTECODE': '1'},
    install: true,
    install_dir: page[1])
endforeach
