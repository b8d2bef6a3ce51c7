if not cpp.has_header('dlpack/dlpack.h')
  error('the C++ library needs the header of DLPack 1')
endif

public_headers = include_directories('include', '../../shared/include')
linux = host_machine.system() == 'linux'

client_sources = files(
  'autodiff/backward.cpp',
  'autodiff/record.cpp',
  'collective/calls.cpp',
  'collective/local_group.cpp',
  'collective/registration.cpp',
  'devices/device.cpp',
  'devices/graph.cpp',
  'devices/local_server.cpp',
  'devices/remote.cpp',
  'devices/remote_function.cpp',
  'dispatch.cpp',
  'distributed/all_reduce.cpp',
  'distributed/gradient_sync.cpp',
  'distributed/interleaving.cpp',
  'distributed/marks.cpp',
  'distributed/servers.cpp',
  'distributed/team.cpp',
  'dlpack.cpp',
  'files/graph_file.cpp',
  'files/safetensors.cpp',
  'files/store.cpp',
  'limits.cpp',
  'nn/layers.cpp',
  'nn/module.cpp',
  'nn/optimizers.cpp',
  'nn/parameter.cpp',
  'ops/checks.cpp',
  'ops/creation.cpp',
  'ops/elementwise.cpp',
  'ops/fft.cpp',
  'ops/indexing.cpp',
  'ops/neural.cpp',
  'ops/quantization.cpp',
  'ops/reductions.cpp',
  'ops/views.cpp',
  'ops/windows.cpp',
  'packed/loading.cpp',
  'packed/products.cpp',
  'packed/tensor.cpp',
  'printing.cpp',
  'sharding/checkpoint.cpp',
  'sharding/checkpoint_folder.cpp',
  'sharding/checkpoint_reader.cpp',
  'sharding/checkpoint_shelf.cpp',
  'sharding/checkpoint_store.cpp',
  'sharding/dispatch.cpp',
  'sharding/experts.cpp',
  'sharding/groups.cpp',
  'sharding/parameters.cpp',
  'sharding/projection.cpp',
  'sharding/ranks.cpp',
  'tensor.cpp',
  'transfer.cpp',
)
client_dependencies = [connection, host_backend, capture_backend, file_formats]

# In a wheel it is only a part of the conformance suite.
if in_wheel
  teletensor = declare_dependency(
    link_with: static_library(
      'teletensor',
      client_sources,
      cpp_pch: '../../tools/precompiled/standard.h',
      include_directories: public_headers,
      dependencies: client_dependencies,
      override_options: {'optimization': '0'},
    ),
    include_directories: public_headers,
    dependencies: client_dependencies,
  )
  subdir_done()
endif

client_library = shared_library(
  'teletensor',
  client_sources,
  cpp_pch: '../../tools/precompiled/standard.h',
  include_directories: public_headers,
  dependencies: client_dependencies,
  link_args: linux ? ['-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'] : [],
  link_depends: 'exports.map',
  version: meson.project_version(),
  build_rpath: plugin_rpath.replace('@', origin / '../..'),
  install: true,
  install_rpath: origin / 'teletensor',
)

# What a user's program sees: the public headers, and nothing else.
teletensor = declare_dependency(
  link_with: client_library,
  include_directories: public_headers,
  dependencies: dependency('threads'),
)
meson.override_dependency('teletensor', teletensor)

install_subdir('include/teletensor', install_dir: get_option('includedir'))
import('pkgconfig').generate(
  name: 'teletensor',
  description: 'Tensors on local and remote devices, for C++20',
  libraries: ['-L${libdir}', '-lteletensor', '-pthread'],
)
foreach name : ['teletensorConfig.cmake', 'teletensorConfigVersion.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'INCLUDEDIR': fs.relative_to(get_option('prefix') / get_option('includedir'), get_option('prefix') / get_option('libdir')),
      'VERSION': meson.project_version(),
    },
    format: 'cmake@',
    install_dir: get_option('libdir') / 'cmake/teletensor',
  )
endforeach
