core = declare_dependency(
  link_with: static_library(
    'core',
    'base/settings.cpp',
    'base/text.cpp',
    'tensor/layout.cpp',
    'tensor/shape.cpp',
    'ops/core/op.cpp',
    'ops/core/table.cpp',
    'ops/core/windows.cpp',
    'ops/signature.cpp',
    'backends/backend.cpp',
    'backends/frame_plan.cpp',
    'backends/gpu_backend.cpp',
    'backends/gpu_memory.cpp',
    'backends/nvidia_driver.cpp',
    dependencies: root,
  ),
  dependencies: [root, dependency('dl')],
)

net_dependencies = [core, capnp, libuv, openssl, zstd]
net = declare_dependency(
  link_with: static_library(
    'net',
    'net/client_hello.cpp',
    'net/compression.cpp',
    'net/crypto.cpp',
    'net/endpoint.cpp',
    'net/event_loop.cpp',
    'net/link.cpp',
    'net/socket.cpp',
    'net/tls_stream.cpp',
    dependencies: net_dependencies,
  ),
  dependencies: net_dependencies,
)

file_formats = declare_dependency(
  link_with: static_library('files', 'files/file.cpp', 'files/safetensors_index.cpp', dependencies: [net, json]),
  dependencies: [net, json],
)

subdir('backends')
subdir('collective')
if not in_wheel
  install_subdir('include/teletensor', install_dir: get_option('includedir'))
endif
