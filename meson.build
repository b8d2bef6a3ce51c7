project(
  'teletensor',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.3',
  default_options: [
    'cpp_std=c++20',
    'warning_level=2',
    'optimization=2',
    'debug=false',
    'b_ndebug=true',
    'libdir=lib',
  ],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
add_project_arguments(
  '-Wno-missing-field-initializers',
  '-fvisibility=hidden',
  '-fvisibility-inlines-hidden',
  '-DTELETENSOR_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)

# Includes are spelled from the root of the checkout, and public ones as users spell them.
root = declare_dependency(
  include_directories: ['.', 'shared/include'],
  dependencies: dependency('threads'),
)
capnp = dependency('capnp-rpc', version: ['>=1.1', '<2'], include_type: 'system')
libuv = dependency('libuv', include_type: 'system')
openssl = dependency('openssl', version: '>=3', include_type: 'system')
zstd = dependency('libzstd', version: '>=1.4', include_type: 'system')
cli11 = dependency('CLI11', include_type: 'system')
json = dependency('nlohmann_json', include_type: 'system')
# Used header-only, in one file. Not every package of it has a pkg-config file.
if not cpp.has_header('toml++/toml.h')
  error('teletensor needs the headers of toml++ 3')
endif

have_server = get_option('server').require(
  host_machine.system() == 'linux',
  error_message: 'the server runs only on Linux',
).allowed()
in_wheel = get_option('wheel')
# The GPU smoke test's wheel has the conformance suite among its programs.
tests_in_wheel = in_wheel and get_option('tests').enabled()
python = import('python').find_installation(get_option('python'), pure: false, required: in_wheel)
origin = host_machine.system() == 'darwin' ? '@loader_path' : '$ORIGIN'
if in_wheel
  program_dir = python.get_install_dir() / 'teletensor/bin'
  plugin_dir = program_dir
  program_rpath = origin
else
  program_dir = get_option('bindir')
  plugin_dir = get_option('libdir') / 'teletensor'
  program_rpath = origin / fs.relative_to(plugin_dir, program_dir)
endif

subdir('schema')
subdir('shared')
subdir('client')
if have_server
  subdir('server')
endif
subdir('command')
if not in_wheel
  subdir('examples')
endif
if have_server and not in_wheel
  # What `./dev demo` and `./dev run` build.
  alias_target('product', server_program, plugins, python_package)
  alias_target('product-for-gpus', server_program, plugins, python_package, gpu_kernels)
  subdir('bench')
  subdir('tests')
  subdir('tools')
elif tests_in_wheel
  subdir('tests')
endif

summary({'Server': have_server, 'CPU': have_cpu, 'LibTorch': have_torch ? torch_version : false, 'CUDA': have_cuda ? nvidia_architectures : false, 'ROCm': have_rocm ? amd_architectures : false, 'WebGPU': have_wgpu}, bool_yn: true, list_sep: ', ')
