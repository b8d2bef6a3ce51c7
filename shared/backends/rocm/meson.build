have_rocm = false
if not have_gpu_plugins
  subdir_done()
endif

if get_option('rocm').allowed()
  found = run_command(python.found() ? python : get_option('python'), files('find_rocm.py'), check: false)
  have_rocm = get_option('rocm').require(found.returncode() == 0, error_message: found.stderr()).allowed()
endif

# As with NVIDIA's, this plugin is built with or without the toolkit.
rocm_plugin_sources = files('driver.cpp', 'plugin.cpp')
plugins += shared_module(
  'teletensor-rocm',
  rocm_plugin_sources,
  cpp_args: '-DTELETENSOR_ROCM_KERNELS=' + have_rocm.to_string(),
  kwargs: gpu_plugin_settings,
)

# The tests build these for a simulated GPU as well.
rocm_host_sources = gpu_host_sources + files('blas.cpp', 'kernels_plugin.cpp', 'runtime.cpp')
if not have_rocm
  subdir_done()
endif

rocm_flags = ['-DTELETENSOR_HIP', '-D__HIP_PLATFORM_AMD__']
rocm_links = []
rocm_folders = []
foreach line : found.stdout().splitlines()
  kind = line.split()[0]
  path = line.replace(kind + ' /', '/')
  if kind == 'version'
    hip_version = line.split()[1]
  elif kind == 'hipcc'
    hipcc = find_program(path)
  elif kind == 'include'
    # Naming the system's folder any earlier would break the compiler's order.
    rocm_flags += (path == '/usr/include' ? '-idirafter' : '-isystem') + path
  else
    rocm_links += kind == 'library' ? path : []
    folder = kind == 'library' ? fs.parent(path) : path
    rocm_folders += folder in rocm_folders or folder.startswith('/usr/lib') ? [] : folder
  endif
endforeach

if amd_architectures.length() == 0
  # A compiler may know a GPU before rocPRIM does.
  amd_architectures = ['gfx908', 'gfx90a', 'gfx1030', 'gfx1100', 'gfx1101', 'gfx1102']
  foreach since, more : {'6.0': 'gfx942', '6.4': ['gfx1151', 'gfx1200', 'gfx1201'], '7.0': 'gfx950'}
    amd_architectures += hip_version.version_compare('>=' + since) ? more : []
  endforeach
endif
rocm_headers = declare_dependency(compile_args: rocm_flags, dependencies: core)

hipcc_flags = gpu_kernel_flags + rocm_flags + gpu_host_flags + (get_option('werror') ? ['-Werror'] : [])
foreach target : amd_architectures
  hipcc_flags += '--offload-arch=' + target
endforeach
rocm_kernels = []
foreach source : gpu_kernel_sources + gpu_sort_source
  rocm_kernels += custom_target(
    input: source,
    output: '@BASENAME@.o',
    depfile: '@BASENAME@.d',
    command: [hipcc, '-xhip', hipcc_flags, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach

gpu_kernels += shared_module(
  'teletensor-rocm-kernels',
  rocm_host_sources,
  rocm_kernels,
  cpp_args: '-DTELETENSOR_AMD_ARCHITECTURES="@0@"'.format(','.join(amd_architectures)),
  link_args: ['-Wl,--no-undefined'] + rocm_links,
  dependencies: rocm_headers,
  build_rpath: ':'.join(rocm_folders),
  install: true,
  install_dir: plugin_dir,
  install_rpath: ':'.join(rocm_folders),
)
