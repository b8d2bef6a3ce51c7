python = import('python').find_installation(
  get_option('python'),
  modules: 'torch',
  pure: false,
  required: get_option('libtorch'),
)
have_torch = python.found()
have_cuda = false
if not have_torch
  get_option('cuda').require(false, error_message: 'CUDA needs the LibTorch backend')
  subdir_done()
endif

found = run_command(python, files('find_torch.py'), check: true).stdout().splitlines()
torch_version = found[0]
torch_libdir = found[2]
have_cuda = get_option('cuda').require(
  fs.exists(torch_libdir / 'libtorch_cuda.so'),
  error_message: 'torch @0@ is not a CUDA build'.format(torch_version),
).allowed()

allowed_ops = []
foreach line : fs.read('allowed_ops.txt').splitlines()
  if not line.startswith('#')
    allowed_ops += line
  endif
endforeach

torch = declare_dependency(
  # After every other folder, because a wheel also ships its own copies of other libraries' headers.
  compile_args: '-idirafter' + found[1],
  link_args: ['-L' + torch_libdir, '-Wl,-rpath,' + torch_libdir, '-ltorch_cpu', '-lc10'],
  link_with: static_library(
    'allowlist',
    configure_file(
      input: 'allowlist.cpp.in',
      output: 'allowlist.cpp',
      configuration: {'ALLOWED_OPS': ' '.join(allowed_ops)},
    ),
    dependencies: root,
  ),
  dependencies: core,
)

if host_machine.system() == 'linux'
  plugins += shared_module(
    'teletensor-libtorch',
    'attention.cpp',
    'backend.cpp',
    'core_kernel.cpp',
    'core_ops.cpp',
    'kernel.cpp',
    cpp_args: '-DTELETENSOR_CUDA=' + have_cuda.to_string(),
    # Nothing names a symbol of libtorch_cuda: loading it is what registers the CUDA kernels.
    link_args: have_cuda ? ['-Wl,--no-as-needed,-ltorch_cuda,--as-needed'] : [],
    dependencies: [torch, host_backend],
    install: true,
    install_dir: plugin_dir,
    install_rpath: torch_libdir,
  )
endif
