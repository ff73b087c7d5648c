subdir('programs')
subdir('fuzz')
subdir('gpu')
subdir('unit')

# The schema, in the form from which Python's protobuf makes its classes.
custom_target('descriptors',
  input: '../proto/muster.proto',
  output: 'muster.descriptors',
  command: [protoc, '--proto_path', meson.project_source_root() / 'proto',
            '--descriptor_set_out=@OUTPUT@', 'muster.proto'],
  build_by_default: true)
