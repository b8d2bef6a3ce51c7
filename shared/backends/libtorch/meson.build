have_torch = false
if not get_option('libtorch').require(python.found(), error_message: 'there is no Python').allowed()
  subdir_done()
endif
found = run_command(python, files('find_torch.py'), get_option('torch'), check: false)
have_torch = get_option('libtorch').require(found.returncode() == 0, error_message: found.stderr()).allowed()
if not have_torch
  subdir_done()
endif

found = found.stdout().splitlines()
torch_version = found[0]
# A wheel has such a folder for each minor version, with all that is built against that one.
torch_folder = 'torch@0@_@1@'.format(torch_version.split('.')[0], torch_version.split('.')[1])
if in_wheel
  program_rpath += ':' + origin / '..' / torch_folder
endif
torch_libdir = found[2]
torch_rpath = in_wheel ? [] : ['-Wl,-rpath,' + torch_libdir]

# Nothing names a symbol of libtorch_cuda or libtorch_hip: loading it is what registers the kernels.
torch_kind = fs.exists(torch_libdir / 'libtorch_cuda.so') ? 'cuda' : ''
torch_kind = fs.exists(torch_libdir / 'libtorch_hip.so') ? 'rocm' : torch_kind
torch_gpus = []
if torch_kind == 'cuda' and have_cuda
  torch_gpus += declare_dependency(
    link_args: ['-Wl,--no-as-needed,-ltorch_cuda,--as-needed', '-lc10_cuda'],
    dependencies: cuda_headers,
  )
elif torch_kind == 'rocm' and have_rocm
  torch_gpus += declare_dependency(
    compile_args: '-DUSE_ROCM=1',
    link_args: ['-Wl,--no-as-needed,-ltorch_hip,--as-needed', '-lc10_hip'],
    dependencies: rocm_headers,
  )
endif

allowed_ops = []
foreach line : fs.read('allowed_ops.txt').splitlines()
  if not line.startswith('#')
    allowed_ops += line
  endif
endforeach

allowlist = static_library(
  'allowlist',
  configure_file(
    input: 'allowlist.cpp.in',
    output: 'allowlist.cpp',
    configuration: {'ALLOWED_OPS': ' '.join(allowed_ops)},
  ),
  dependencies: root,
)

torch = declare_dependency(
  # After every other folder, because a wheel also ships its own copies of other libraries' headers.
  compile_args: '-idirafter' + found[1],
  link_args: ['-L' + torch_libdir, torch_rpath, '-ltorch_cpu', '-lc10'],
  link_with: allowlist,
  dependencies: core,
)

# What the PyTorch device and the plugin both run.
torch_kernels = declare_dependency(
  link_with: static_library(
    'torch-kernels',
    'graph_interface.cpp',
    'portable_kernels.cpp',
    'rnn_schema.cpp',
    dependencies: [torch, json],
  ),
  dependencies: torch,
)

if host_machine.system() == 'linux' and (have_server or not in_wheel)
  plugins += shared_module(
    'teletensor-libtorch',
    'attention.cpp',
    'backend.cpp',
    'batch_norm.cpp',
    'compiled_graphs.cpp',
    'core_kernel.cpp',
    'core_ops.cpp',
    'device_ops.cpp',
    'foreach.cpp',
    'gpu_backend.cpp',
    'gpu_libraries.cpp',
    'kept_graph.cpp',
    'kernel.cpp',
    'op_libraries.cpp',
    'packed.cpp',
    'rnn.cpp',
    'triangles.cpp',
    'value_guard.cpp',
    'value_range.cpp',
    'value_rules.cpp',
    cpp_pch: '../../../tools/precompiled/aten.h',
    cpp_args: [
      '-DTELETENSOR_TORCH_KIND="@0@"'.format(torch_kind),
      '-DTELETENSOR_TORCH_GPUS=@0@'.format(torch_gpus.length()),
    ],
    dependencies: [torch_kernels, host_backend, torch_gpus],
    build_rpath: in_wheel ? '' : '$ORIGIN/../cuda:$ORIGIN/../rocm',
    install: true,
    install_dir: in_wheel ? python.get_install_dir() / 'teletensor' / torch_folder : plugin_dir,
    install_rpath: in_wheel ? '$ORIGIN/../bin:$ORIGIN/../../torch/lib' : '$ORIGIN:' + torch_libdir,
    install_tag: 'torch',
  )
endif
