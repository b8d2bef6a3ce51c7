capnp_tool = find_program('capnp')
capnp_plugin = find_program('capnpc-c++')

schema_sources = []
schema_headers = []
foreach name : ['teletensor', 'local', 'parked']
  generated = custom_target(
    input: name + '.capnp',
    output: [name + '.capnp.h', name + '.capnp.c++'],
    depend_files: 'teletensor.capnp',
    command: [
      capnp_tool,
      'compile',
      '--import-path=' + capnp.get_variable('includedir'),
      '--src-prefix=@CURRENT_SOURCE_DIR@',
      '--output=' + capnp_plugin.full_path() + ':@OUTDIR@',
      '@INPUT@',
    ],
  )
  schema_headers += generated[0]
  schema_sources += generated
endforeach

alias_target('schema-headers', schema_sources)

schema = declare_dependency(
  link_with: static_library('schema', schema_sources, dependencies: capnp),
  sources: schema_headers,
  dependencies: [root, capnp],
)
