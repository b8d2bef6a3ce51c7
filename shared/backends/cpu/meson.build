highway = dependency('libhwy', version: '>=1.3', required: get_option('cpu'), include_type: 'system')
onednn = cpp.find_library('dnnl', has_headers: 'dnnl.hpp', required: get_option('cpu'))
openmp = dependency('openmp', required: get_option('cpu'))
have_cpu = highway.found() and onednn.found() and openmp.found()
if not have_cpu
  subdir_done()
endif

plugins += shared_module(
  'teletensor-cpu',
  'allocator.cpp',
  'attention.cpp',
  'backend.cpp',
  'convolution.cpp',
  'elementwise.cpp',
  'fibers.cpp',
  'floats.cpp',
  'large_matmul.cpp',
  'matmul.cpp',
  'packed.cpp',
  'packed_simd.cpp',
  'reductions.cpp',
  'simd.cpp',
  'threads.cpp',
  dependencies: [host_backend, highway, onednn, openmp],
  name_suffix: 'so',
  install: true,
  install_dir: plugin_dir,
)
