# The kinds of GPU that a server looks for by default, in order. Each has a folder in backends/.
gpu_kinds = ['cuda', 'rocm']
# These it serves only when they are named, since PyTorch's clients can't use them.
named_kinds = ['wgpu']

core_library = static_library(
  'core',
  'base/settings.cpp',
  'base/text.cpp',
  'tensor/layout.cpp',
  'tensor/shape.cpp',
  'ops/core/op.cpp',
  'ops/core/table.cpp',
  'ops/core/windows.cpp',
  'ops/signature.cpp',
  'backends/device_figures.cpp',
  'backends/device_list.cpp',
  'backends/frame_plan.cpp',
  'backends/gpu_backend.cpp',
  'backends/plugin.cpp',
  cpp_args: [
    '-DTELETENSOR_GPU_KINDS="@0@"'.format(','.join(gpu_kinds)),
    '-DTELETENSOR_NAMED_KINDS="@0@"'.format(','.join(named_kinds)),
  ],
  dependencies: root,
)
core = declare_dependency(link_with: core_library, dependencies: [root, dependency('dl')])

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
    'net/tls_records.cpp',
    'net/tls_stream.cpp',
    'net/traffic_key.cpp',
    dependencies: net_dependencies,
  ),
  dependencies: net_dependencies,
)

file_formats = declare_dependency(
  link_with: static_library(
    'files',
    'files/file.cpp',
    'files/safetensors_index.cpp',
    'store/format.cpp',
    dependencies: [net, json],
  ),
  dependencies: [net, json],
)

subdir('backends')
subdir('collective')
if in_wheel
  subdir_done()
endif
install_subdir('include/teletensor', install_dir: get_option('includedir'))

# What a plugin that is built elsewhere needs. It can derive its backend from the host's.
install_headers(
  'backends/backend.h',
  'backends/frame_plan.h',
  'backends/gpu_backend.h',
  'backends/host/host_backend.h',
  'backends/plugin.h',
  'base/error.h',
  'base/findings.h',
  'base/text.h',
  'kernels/frame.h',
  'kernels/walk.h',
  'ops/bytes.h',
  'ops/core/arithmetic.h',
  'ops/core/binary.h',
  'ops/core/creation.h',
  'ops/core/elementwise.h',
  'ops/core/indexing.h',
  'ops/core/neural.h',
  'ops/core/op.h',
  'ops/core/packed.h',
  'ops/core/reductions.h',
  'ops/core/table.h',
  'ops/core/unary.h',
  'ops/core/windows.h',
  'ops/instruction.h',
  'ops/signature.h',
  'tensor/dtype.h',
  'tensor/layout.h',
  'tensor/quantization.h',
  'tensor/shape.h',
  'tensor/small_float.h',
  subdir: 'teletensor-plugin/shared',
  preserve_path: true,
)
static_library('teletensor-plugin', link_whole: [host_library, core_library], install: true)
import('pkgconfig').generate(
  name: 'teletensor-plugin',
  description: 'For writing a backend of teletensor, in C++20',
  subdirs: ['.', 'teletensor-plugin'],
  libraries: ['-L${libdir}', '-lteletensor-plugin', '-pthread'],
)
