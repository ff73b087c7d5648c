foreach name : ['METADATA', 'entry_points.txt']
  custom_target(input: name, output: name, command: copy_command,
    install: true, install_dir: libexec_dir / 'python' / fs.name(meson.current_source_dir()))
endforeach
