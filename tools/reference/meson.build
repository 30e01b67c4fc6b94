reference_dependencies = [math, mircuda_dep.partial_dependency(includes: true), dependency('openmp')]

reference_dep = declare_dependency(
  dependencies: reference_dependencies,
  include_directories: tools_includes,
  link_with: static_library(
    'reference',
    files('attention.c', 'compare.c', 'decode.c', 'elements.c', 'fp8.c', 'gguf.c', 'linear.c',
          'moe.c', 'random.c', 'random_block.c', 'router.c'),
    dependencies: reference_dependencies,
    include_directories: [tools_includes, '../../kernels_src'], # for GGUF's codebooks
  ),
)
