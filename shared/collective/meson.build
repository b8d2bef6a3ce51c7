collective_dependencies = [core, schema]
collective = declare_dependency(
  link_with: static_library(
    'collective',
    'arithmetic.cpp',
    'config.cpp',
    'declaration.cpp',
    'exchange.cpp',
    'local_members.cpp',
    'member.cpp',
    'node_join.cpp',
    'node_plan.cpp',
    'roster.cpp',
    'routes.cpp',
    'runner.cpp',
    'schedule.cpp',
    'wire.cpp',
    cpp_args: ['-fopenmp-simd', '-fno-trapping-math'],
    dependencies: collective_dependencies,
  ),
  dependencies: collective_dependencies,
)
