wgpu_native = cpp.find_library('wgpu_native', has_headers: 'wgpu.h', required: get_option('wgpu'))
have_wgpu = wgpu_native.found()
if not have_wgpu
  subdir_done()
endif

wgsl_library = custom_target(
  input: [
    'wgsl/attention.wgsl',
    'wgsl/dtypes.wgsl',
    'wgsl/elementwise.wgsl',
    'wgsl/fft.wgsl',
    'wgsl/fibers.wgsl',
    'wgsl/floats.wgsl',
    'wgsl/functions.wgsl',
    'wgsl/indexing.wgsl',
    'wgsl/integers.wgsl',
    'wgsl/packed.wgsl',
    'wgsl/products.wgsl',
    'wgsl/windows.wgsl',
  ],
  output: 'library_text.cpp',
  command: [find_program('python3'), files('embed_library.py'), '@OUTPUT@', '@INPUT@'],
)

wgpu_runtime = declare_dependency(
  link_with: static_library(
    'wgpu-runtime',
    'runtime/adapters.cpp',
    'runtime/context.cpp',
    'runtime/logical_device.cpp',
    'runtime/loop_probe.cpp',
    'runtime/pipelines.cpp',
    'runtime/pool.cpp',
    'runtime/queue.cpp',
    dependencies: core,
  ),
  dependencies: [core, wgpu_native],
)

# These run once for each signature, and compile much faster unoptimised.
wgpu_routines = static_library(
  'wgpu-routines',
  'routines/convolution.cpp',
  'routines/elementwise.cpp',
  'routines/fft.cpp',
  'routines/fibers.cpp',
  'routines/indexing.cpp',
  'routines/normalizing.cpp',
  'routines/packed.cpp',
  'routines/products.cpp',
  'routines/windows.cpp',
  dependencies: core,
  override_options: {'optimization': '0'},
)

plugins += shared_module(
  'teletensor-wgpu',
  'backend.cpp',
  'plan.cpp',
  'plugin.cpp',
  'shader/accessors.cpp',
  'shader/dispatch.cpp',
  'shader/linker.cpp',
  wgsl_library,
  link_with: wgpu_routines,
  dependencies: wgpu_runtime,
  name_suffix: 'so',
  install: true,
  install_dir: plugin_dir,
)
