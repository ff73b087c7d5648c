protobuf_c = dependency('libprotobuf-c')

# No text has a NUL, so the C code gets it as strings, which are the same on the wire and which
# protobuf-c does not hold to UTF-8. Only Piece.data stays bytes.
text_schema = custom_target('text-schema',
  input: 'muster.proto',
  output: 'muster.proto',
  capture: true,
  command: [find_program('sed'), '-e', '/ bytes data /!s/^ *bytes /  string /',
            '-e', 's/repeated bytes /repeated string /', '@INPUT@'])

# Debian has the first, and conda-forge only the second, with protobuf-c as its plugin.
protoc = find_program('protoc-c', 'protoc')

schema = custom_target('schema',
  input: text_schema,
  output: ['muster.pb-c.c', 'muster.pb-c.h'],
  command: [protoc, '--proto_path=.', '--c_out=@BUILD_ROOT@',
            '@INPUT@'])

proto_include = include_directories('include')

proto_library = static_library('proto', schema,
  include_directories: root_include,
  dependencies: protobuf_c,
  gnu_symbol_visibility: 'hidden')
proto = declare_dependency(
  link_with: proto_library,
  sources: schema[1],
  include_directories: [root_include, proto_include],
  dependencies: protobuf_c)

install_subdir('include/muster', install_dir: get_option('includedir'))
