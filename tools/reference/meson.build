reference_dependencies = [math, mircuda_dep.partial_dependency(includes: true), dependency('openmp')]

reference_dep = declare_dependency(
  dependencies: reference_dependencies,
  include_directories: tools_includes,
  link_with: static_library(
    'reference',
    files('compare.c', 'decode.c', 'elements.c', 'linear.c', 'random.c'),
    dependencies: reference_dependencies,
    include_directories: tools_includes,
  ),
)
