have_cuda = false
if not have_gpu_plugins
  subdir_done()
endif

# This plugin is built with or without the toolkit, so a server that lacks the kernels still finds
# the GPUs and says what is missing.
nvidia_driver = static_library('nvidia-driver', 'driver/nvidia_driver.cpp', dependencies: core)
plugins += shared_module(
  'teletensor-cuda',
  'driver/management.cpp',
  'driver/plugin.cpp',
  link_with: nvidia_driver,
  kwargs: gpu_plugin_settings,
)
if get_option('cuda').disabled()
  subdir_done()
endif

found = run_command(python.found() ? python : get_option('python'), files('find_cuda.py'), check: false)
have_cuda = get_option('cuda').require(found.returncode() == 0, error_message: found.stderr()).allowed()
if not have_cuda
  subdir_done()
endif

cuda_includes = []
cuda_links = []
cuda_folders = []
foreach line : found.stdout().splitlines()
  kind = line.split()[0]
  path = line.replace(kind + ' /', '/')
  if kind == 'nvcc'
    nvcc = find_program(path)
  elif kind == 'stub'
    cuda_driver_stub = path
  elif kind == 'include'
    cuda_includes += '-isystem' + path
  else
    cuda_links += path
    folder = fs.parent(path)
    if in_wheel and folder.contains('-packages/nvidia/')
      folder = '$ORIGIN/../..' / folder.split('-packages/')[-1]
    endif
    if kind == 'library' and folder not in cuda_folders
      cuda_folders += folder
    endif
  endif
endforeach

if nvidia_architectures.length() == 0
  # Blackwell's need CUDA 12.8.
  known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  foreach architecture : ['75', '80', '86', '89', '90', '100', '120']
    if 'sm_' + architecture in known
      nvidia_architectures += architecture
    endif
  endforeach
endif
cuda_headers = declare_dependency(
  compile_args: cuda_includes + ('-DTELETENSOR_CUDA_ARCHITECTURES=' + ','.join(nvidia_architectures)),
  dependencies: core,
)
cuda_libraries = declare_dependency(
  link_args: cuda_links + ['-lrt', '-Wl,-rpath,' + ':'.join(cuda_folders)],
  dependencies: cuda_headers,
)

# The tests link this to a simulated GPU as well.
cuda_host_code = static_library(
  'cuda-host',
  gpu_host_sources,
  'driver_pool.cpp',
  'kernels_plugin.cpp',
  'libraries/blas.cpp',
  'libraries/convolution.cpp',
  'libraries/dnn_graph.cpp',
  'libraries/fused_attention.cpp',
  'libraries/libraries.cpp',
  'plan/layouts.cpp',
  'runtime.cpp',
  link_whole: nvidia_driver,
  dependencies: cuda_headers,
)

compiler = cpp.cmd_array()
nvcc_flags = gpu_kernel_flags + [
  '-x', 'cu', '--extended-lambda', '-ccbin', compiler[-1], '-Xcompiler=' + ','.join(gpu_host_flags),
]
foreach include : cuda_includes
  nvcc_flags += '-Xcompiler=' + include
endforeach
if get_option('werror')
  nvcc_flags += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif
newest = 0
foreach architecture : nvidia_architectures
  nvcc_flags += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
  newest = architecture.to_int() > newest ? architecture.to_int() : newest
endforeach
# A driver compiles this for a later GPU.
nvcc_flags += '-gencode=arch=compute_@0@,code=compute_@0@'.format(newest)

cuda_kernels = []
foreach source : gpu_kernel_sources + gpu_sort_source
  cuda_kernels += custom_target(
    input: source,
    output: '@BASENAME@.o',
    depfile: '@BASENAME@.d',
    command: [
      compiler.length() > 1 ? compiler[0] : [],  # Such as ccache.
      nvcc, nvcc_flags, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@',
    ],
  )
endforeach

gpu_kernels += shared_module(
  'teletensor-cuda-kernels',
  cuda_kernels,
  link_whole: cuda_host_code,
  link_args: '-Wl,--no-undefined,--exclude-libs=libcudart_static.a',
  dependencies: cuda_libraries,
  install: true,
  install_dir: plugin_dir,
  install_rpath: ':'.join(cuda_folders),
)
