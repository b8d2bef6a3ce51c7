have_cuda = false
if host_machine.system() != 'linux' or (in_wheel and not have_server)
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
  dependencies: core,
  build_rpath: '$ORIGIN',
  install: true,
  install_dir: plugin_dir,
  install_rpath: '$ORIGIN',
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

architectures = get_option('gpu_architectures')
if architectures.length() == 0
  # Blackwell's need CUDA 12.8.
  known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  foreach architecture : ['75', '80', '86', '89', '90', '100', '120']
    if 'sm_' + architecture in known
      architectures += architecture
    endif
  endforeach
endif
cuda_headers = declare_dependency(
  compile_args: cuda_includes + ('-DTELETENSOR_CUDA_ARCHITECTURES=' + ','.join(architectures)),
  dependencies: core,
)
cuda_libraries = declare_dependency(
  link_args: cuda_links + ['-lrt', '-Wl,-rpath,' + ':'.join(cuda_folders)],
  dependencies: cuda_headers,
)

# The tests link this to a simulated GPU as well.
cuda_host_code = static_library(
  'cuda-host',
  'backend.cpp',
  'libraries/attention.cpp',
  'libraries/blas.cpp',
  'libraries/convolution.cpp',
  'libraries/dnn_graph.cpp',
  'libraries/fft.cpp',
  'libraries/nccl.cpp',
  'native_gpu.cpp',
  'plan/layouts.cpp',
  'run.cpp',
  'runtime/arena.cpp',
  'runtime/gpu.cpp',
  'runtime/graph.cpp',
  'runtime/handles.cpp',
  'runtime/launch_order.cpp',
  'runtime/pool.cpp',
  'runtime/staging.cpp',
  'runtime/status.cpp',
  link_whole: nvidia_driver,
  dependencies: cuda_headers,
)

cuda_kernel_sources = files(
  'kernels/shared_kernels.cpp',
  'kernels/copying.cpp',
  'kernels/elementwise.cpp',
  'kernels/packed.cpp',
  'kernels/reductions.cpp',
  'kernels/resampling.cpp',
  'kernels/rows.cpp',
  'kernels/sorting.cpp',
)

compiler = cpp.cmd_array()
nvcc_flags = [
  '-x', 'cu', '-std=c++20', '-O2', '-DNDEBUG', '--extended-lambda', '-ccbin', compiler[-1],
  '-Xcompiler=-fPIC,-fvisibility=hidden,-fvisibility-inlines-hidden,-Wall,-Wextra',
  '-Xcompiler=-Wno-missing-field-initializers',
  # These expand to relative paths, so that ccache serves a second clone too.
  '-I@SOURCE_ROOT@', '-I@SOURCE_ROOT@/shared/include',
]
foreach include : cuda_includes
  nvcc_flags += '-Xcompiler=' + include
endforeach
if get_option('werror')
  nvcc_flags += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif
newest = 0
foreach architecture : architectures
  nvcc_flags += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
  newest = architecture.to_int() > newest ? architecture.to_int() : newest
endforeach
# A driver compiles this for a later GPU.
nvcc_flags += '-gencode=arch=compute_@0@,code=compute_@0@'.format(newest)

cuda_kernels = []
foreach source : cuda_kernel_sources + files('kernels/radix_sort.cu')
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
