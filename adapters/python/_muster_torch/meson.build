folder = libexec_dir / 'python/_muster_torch'
foreach name : ['__init__.py', 'calls.py', 'exits.py', 'groups.py', 'library.py', 'sites.py']
  custom_target(input: name, output: name, command: copy_command,
                install: true, install_dir: folder)
endforeach

# See library.py.
install_symlink('libmuster.so.0', install_dir: folder,
                pointing_to: '../..' / way['libexec_to_lib'] / 'libmuster.so.0')
